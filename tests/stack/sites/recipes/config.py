import json
import os

given = json.loads(os.environ["FROM_TEST"])
DATABASES, DLOCK, REDIS_URL = given["DATABASES"], given["DLOCK"], given["REDIS_URL"]

SECRET_KEY = "tests"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "shop.urls"
INSTALLED_APPS = ["django_dlock", "django_rq", "django_tasks_db", "huey.contrib.djhuey", "shop"]
MIDDLEWARE = ["django_dlock.middleware.LockMiddleware"]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
CACHES = {"default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": REDIS_URL}}
RQ_QUEUES = {"default": {"URL": REDIS_URL}}
HUEY = {"url": REDIS_URL, "immediate": False}
TASKS = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}}
