"""A site for the browser: the admin, and a view that holds a lock until the test lets it go."""

from django.contrib import admin
from django.contrib.staticfiles.views import serve
from django.http import HttpResponse
from django.urls import path

from django_dlock import distributed_lock
from tests.integrations.tasks import journal


@distributed_lock(lambda request: request.GET["name"], on_lost="log", wait=30)
def hold(request):
    journal.wait_at(request.GET["name"])
    return HttpResponse()


urlpatterns = [
    path("hold/", hold),
    path("admin/", admin.site.urls),
    path("static/<path:path>", serve, {"insecure": True}),
]
