from celery import shared_task

from django_dlock import distributed_lock

from .stock import receive_delivery


@shared_task
@distributed_lock("stock:{product_id}")
def restock(product_id: int, units: int) -> None:
    """Takes the checkout's lock. While a buyer has it, the task is parked."""
    receive_delivery(product_id, units)
