from tests.views.sale import UnderARealServer


class TestUnderGunicorn(UnderARealServer):
    server = "gunicorn"
