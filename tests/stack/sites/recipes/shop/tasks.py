"""Where huey looks for tasks."""

from shop.huey_tasks import sync_account

__all__ = ["sync_account"]
