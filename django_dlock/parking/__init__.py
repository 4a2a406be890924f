"""Tasks that wait in a table, and whose turn it is. Nothing here knows Celery."""
