"""`refusal`: the answer to a busy or unavailable lock, for a framework's own exception handler."""

from django_dlock.integrations.refusals import refusal

__all__ = ["refusal"]
