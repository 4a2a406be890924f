"""The ways in which a lock fails."""


class LockError(Exception):
    """Base of the lock errors. `name` is the lock's name, where one is known."""

    def __init__(self, message: str = "", name: str = "") -> None:
        # Pickle and Celery's JSON results rebuild an exception from its args.
        super().__init__(message, name)
        self.name = name

    def __str__(self) -> str:
        return str(self.args[0])


class LockBusy(LockError):
    """Someone else has the lock."""

    #: The id of the Celery task that has it, if a task does.
    task_id = ""


class LockUnavailable(LockError):
    """The backend cannot say who has the lock."""


class LockLost(LockError):
    """We had the lock and cannot prove it any more."""
