from django.contrib import admin
from django.http import HttpResponse
from django.urls import path
from shop.views import buy

from django_dlock import distributed_lock


def reserve(request, name):
    return HttpResponse(distributed_lock(name, wait=0).acquire().detach(60))


@distributed_lock("{name}", wait=0)
async def look(request, name):
    return HttpResponse()


urlpatterns = [
    path("admin/", admin.site.urls),
    path("buy/<int:pk>", buy),
    path("reserve/<name>", reserve),
    path("look/<name>", look),
]
