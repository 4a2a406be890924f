"""The Redis backend: one server, Sentinel or Cluster."""

from django_dlock.backends.redis.backend import RedisBackend

__all__ = ["RedisBackend"]
