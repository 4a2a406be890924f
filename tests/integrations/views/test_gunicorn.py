from tests.integrations.views.sale import UnderARealServer


class TestUnderGunicorn(UnderARealServer):
    server = "gunicorn"
