"""Celery tasks. Only `current` and `markers` can be imported without Celery."""
