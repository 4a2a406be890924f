"""What one Redis server has told us about itself."""

import math
import re

from django_dlock.backends.base import Server
from django_dlock.backends.redis.config import Config
from django_dlock.backends.redis.sentinels import Address
from django_dlock.runtime.process import now

#: How long we trust what a server said about its replicas and its eviction policy.
SURVEY_INTERVAL = 1.0

RUN = re.compile(rb"run_id:(\w+).*uptime_in_seconds:(\d+)", re.DOTALL)
#: Our records have no Redis expiry, which keeps them from the volatile-* policies.
EVICTING = re.compile(rb"maxmemory_policy:(allkeys\S+)")


class RedisServer(Server):
    """One run of one server. Nothing learnt about it holds for its successor, or after a restart.

    `about` is its INFO server. Where that is forbidden, all that we know of it is its address.
    """

    def __init__(
        self, config: Config, address: Address | None = None, about: object = None
    ) -> None:
        self._config = config
        self.address = address
        if found := RUN.search(about) if isinstance(about, bytes) else None:
            self.run_id = found[1].decode()
            # Uptime is the difference of two whole seconds.
            self.started = now() - max(int(found[2]) - 1, 0)
        #: How many replicas we count on, and how many have to acknowledge a write.
        self.replicas, self.needed = 0, config.replicas or 0
        self._eviction = ""
        self.needs_surveys = any((config.replicas is None, config.checks_storage, config.sentinel))
        self.survey_due = -math.inf if self.needs_surveys else math.inf
        #: Until then a write needs no second look.
        self.plain_until = -math.inf if self.needed else self.survey_due

    def note(self, online: int, memory: bytes, waited: bool) -> None:
        """Take in a survey: the number of replicas online, and INFO memory.

        A replica that has left may be the new primary, and the old one is the last to hear. So
        fewer are counted on only when we have `waited` for them in vain.
        """
        config = self._config
        policy = EVICTING.search(memory)
        self._eviction = policy[1].decode() if policy and config.checks_storage else ""
        self.replicas = online if waited else max(online, self.replicas)
        self.needed = self.replicas if config.replicas is None else config.replicas
        self.survey_due = now() + SURVEY_INTERVAL
        # Under Sentinel the next connection may lead to another server, which has been deposed.
        plain = not (self.needed or self._eviction or config.sentinel)
        self.plain_until = self.survey_due if plain else -math.inf

    def refuse_eviction(self) -> None:
        if self._eviction:
            raise self._config.alias.refuse(
                f"this Redis may evict a held lock (maxmemory-policy is {self._eviction}). Set "
                "maxmemory-policy to noeviction or a volatile-* policy, or use another server. "
                'To accept the risk, set "allow_unsafe_storage": True.'
            )
