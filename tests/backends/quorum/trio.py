"""Three Redis servers as a quorum, each behind a proxy and also an alias of its own."""

from django_dlock import distributed_lock
from django_dlock.core.settings import get_backend
from lab import Proxy, Redis, wait_until
from tests.support.looking import holders, quorum_of, token, until_settled
from tests.support.marks import as_if_long_in_use
from tests.support.stores import redis_alias

MEMBERS = ("one", "two", "three")


class Trio:
    def __init__(self, stack, use):
        self.servers = [stack.enter_context(Redis()) for _ in MEMBERS]
        for server in self.servers:
            as_if_long_in_use(server.client())
        self.links = [stack.enter_context(Proxy(server.port)) for server in self.servers]
        proxied = [redis_alias(f"redis://127.0.0.1:{link.port}") for link in self.links]
        self.dlock = {"default": quorum_of(*MEMBERS), **dict(zip(MEMBERS, proxied, strict=True))}
        use(**self.dlock)
        with distributed_lock("connect") as lease:
            self.until_holders("connect", *[[token(lease)]] * 3)
        self.until_holders("connect", [], [], [])
        until_settled()
        self.members = get_backend("default")._members

    def until_holders(self, name, *expected):
        def matches():
            return tuple(holders(server, name) for server in self.servers) == expected

        wait_until(matches, f"the members to hold {expected}", 20)

    def hold_on_the_first_two(self, name, **terms):
        with distributed_lock(name, using="three").acquire():
            lease = distributed_lock(name, wait=0, **terms).acquire()
            wait_until(lambda: not self.members[2].backlog, "the third member's refusal")
        self.until_holders(name, [token(lease)], [token(lease)], [])
        return lease
