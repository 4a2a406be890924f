from shop import django_tasks, huey_tasks, jobs, misplaced

SENDERS = {
    "rq": jobs.sync_account.delay,
    "above rq": misplaced.sync_account.delay,
    "huey": huey_tasks.sync_account,
    "django": django_tasks.sync_account.enqueue,
}


def send(queue, count):
    for _ in range(count):
        SENDERS[queue](7)
