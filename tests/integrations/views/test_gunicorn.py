from collections import Counter

from lab import Postgres, WebServer
from tests.app.models import Event
from tests.integrations.views.sale import SOLD, UnderARealServer, stock, visit
from tests.support.children import environment, in_thread
from tests.support.servers import migrated, set_database


class TestUnderGunicorn(UnderARealServer):
    server = "gunicorn"


def test_40_workers_on_one_name_fit_in_postgresqls_default_100_connections(stack, sqlite):
    postgres = stack.enter_context(Postgres("--max_connections=100", durable=False))
    database = migrated(postgres.database("shop"))
    set_database("default", database)
    stock(200)
    variables = environment(
        DATABASES={"default": {**database, "ATOMIC_REQUESTS": True, "CONN_MAX_AGE": None}},
        DLOCK=None,
        ROOT_URLCONF="tests.integrations.views.shop",
        MIDDLEWARE=[],
    )
    app = "tests.integrations.views.shop:wsgi"
    with WebServer(app, "--preload", workers=40, env=variables) as server:
        clients = [in_thread(visit, server, "buy") for _ in range(200)]
        assert Counter(client.result(100) for client in clients) == {SOLD: 200}
    assert Event.objects.count() == 200
    assert "too many clients" not in postgres.output()
