from django_rq import job
from shop.provider import synchronise

from django_dlock import distributed_lock


@distributed_lock("sync:{account}", wait=60)
@job
def sync_account(account):
    synchronise(account)
