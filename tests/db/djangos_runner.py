"""A runner for Django's own tests, which puts each of them inside a lock."""

from unittest import TextTestResult

from django.test.runner import DiscoverRunner

from django_dlock import distributed_lock
from django_dlock.db import guard


class Result(TextTestResult):
    def startTest(self, test):  # noqa: N802
        super().startTest(test)
        self.lease = distributed_lock(test.id()).acquire().__enter__()

    def stopTest(self, test):  # noqa: N802
        self.lease.release()
        super().stopTest(test)


class Runner(DiscoverRunner):
    def get_resultclass(self):
        return Result

    def run_suite(self, suite, **kwargs):
        finish, commits = guard.Commit.finish, []
        guard.Commit.finish = lambda *args: commits.append(finish(*args))
        try:
            return super().run_suite(suite, **kwargs)
        finally:
            print(f"{len(commits)} guarded commits")
