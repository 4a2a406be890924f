"""Build the package, install it as a stranger would, and follow the README: `tox -e package`."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from lab import Redis
from tests.support.docs import ROOT, samples

VIEW = """
from django.contrib import admin
from django.http import HttpResponse
from django.urls import path
{view}
urlpatterns = [path("admin/", admin.site.urls), path("buy/<int:product_id>/", checkout)]
"""

VISIT = """
import re
from importlib.util import find_spec
from django.contrib.auth.models import User
from django.contrib.staticfiles import finders
from django.test import Client
from django.utils import translation
from django_dlock import distributed_lock

assert bool(find_spec("redis")) is bool(find_spec("celery")) is {extras}
client = Client(headers={{"host": "localhost"}})
client.force_login(User.objects.create_superuser("operator-{extras}"))
assert client.post("/buy/7/").content == b"bought"
lease = distributed_lock("stock:7").acquire()
assert client.post("/buy/7/").status_code == 409
page = client.get("/admin/django_dlock/lock/").content.decode()
assert "stock:7" in page
for path in re.findall(r'"/static/(django_dlock/[^"]+)', page):
    assert finders.find(path), path
with translation.override("zh-hans"):
    assert "锁" in client.get("/admin/django_dlock/lock/").content.decode()
lease.release()
{block}
"""

TASK = """
from celery import Celery
from celery.contrib.testing.worker import start_worker
from redis import Redis
from shop.urls import sync_account

app = Celery(broker="{broker}", backend="{broker}")
app.set_default()
with start_worker(app, perform_ping_check=False):
    with distributed_lock("sync:7"):
        assert any(Redis.from_url("{locks}").hexists(f"dlock:{{n}}", "sync:7") for n in range(32))
        result = sync_account.delay(7)
        while result.state == "PENDING":
            pass
        assert result.state == "RETRY"
    result.get(timeout=60)
"""


def run(*command, cwd):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("DJANGO_", "PYTHON"))}
    subprocess.run(command, cwd=cwd, env=environment, check=True, timeout=300)


def follow_the_readme(home, requirement):
    home.mkdir()
    run(sys.executable, "-m", "venv", "venv", cwd=home)
    python = home / "venv/bin/python"
    first, block, redis_settings = samples("README.md")
    first = first.replace("product_id): ...", 'product_id): return HttpResponse("bought")')
    without_celery = first.split("\n", 1)[1].partition("@shared_task")[0]

    def add_settings(text):
        with (home / "shop/settings.py").open("a") as settings:
            settings.write(text)

    def visit(view, script):
        (home / "shop/urls.py").write_text(VIEW.format(view=view))
        run(python, "manage.py", "check", "--fail-level", "WARNING", cwd=home)
        run(python, "manage.py", "shell", "-v", "0", "-c", script, cwd=home)

    run(python, "-m", "pip", "install", "-q", requirement.format(extras=""), cwd=home)
    run(python, "-m", "django", "startproject", "shop", ".", cwd=home)
    add_settings('INSTALLED_APPS += ["django_dlock"]\n')
    run(python, "manage.py", "migrate", "-v", "0", cwd=home)
    visit(without_celery, VISIT.format(extras=False, block=block))

    run(python, "-m", "pip", "install", "-q", requirement.format(extras="[redis,celery]"), cwd=home)
    with Redis() as redis:
        add_settings(redis_settings.replace("localhost:6379", f"{redis.host}:{redis.port}"))
        add_settings('DLOCK["default"]["WAIT"] = 0\n')
        task = TASK.format(broker=redis.url(0), locks=redis.url(1))
        visit(first, VISIT.format(extras=True, block=block) + task)


def main():
    with tempfile.TemporaryDirectory() as directory:
        top = Path(directory)
        source = top / "source"
        ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "var")
        shutil.copytree(ROOT, source, ignore=ignored)
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for arguments in (("init", "-q"), ("add", "."), ("commit", "-qm", "Snapshot")):
            run(*git, *arguments, cwd=source)
        # This builds the sdist, and the wheel from it.
        run(sys.executable, "-m", "build", "--quiet", "--outdir", top / "dist", cwd=source)
        [wheel] = top.glob("dist/*.whl")
        follow_the_readme(top / "from-wheel", f"django_dlock{{extras}} @ {wheel.as_uri()}")
        follow_the_readme(
            top / "from-git", f"django_dlock{{extras}} @ git+file://localhost{source}"
        )
    print("The wheel and the git URL both work as the README says.")


main()
