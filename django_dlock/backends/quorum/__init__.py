"""Redlock over any other aliases."""

from django_dlock.backends.quorum.backend import QuorumBackend

__all__ = ["QuorumBackend"]
