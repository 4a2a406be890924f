import html
import re

from django.contrib.auth.models import Permission, User

LIST, INCIDENTS = "/admin/django_dlock/lock/", "/admin/django_dlock/incident/"
#: Markup, a terminal escape, a newline, NUL, a right-to-left override and a lone surrogate.
NASTY = "<script>\x1b[2J\n\0\u202e\ud800锁"
NASTY_SHOWN = r"<script>\x1b[2J\n\x00\u202e\ud800锁"


def staff(name, *permissions):
    user = User.objects.create_user(name, password=name, is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    return user


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", markup)).split())


def cells(response, column):
    """The text of a column, top to bottom."""
    return [words(cell) for cell in re.findall(f'"field-{column}">(.*?)</td>', response.text)]


def ticks(response):
    """What the page's checkboxes or hidden fields would send."""
    return re.findall(r'name="_selected_action" value="(\w+)"', response.text)


def detail_url(response):
    return html.unescape(re.search(r'<a href="([^"]*)" data-key', response.text)[1])
