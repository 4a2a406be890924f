"""Which calls of a `UniqueTask` count as equal, and which options it refuses."""

import pytest

from django_dlock.celery import UniqueTask

pytestmark = pytest.mark.usefixtures("memory_store")


def report(account, period="day", **filters): ...


def bound_report(self, account, period="day"): ...


@pytest.fixture
def unique(app):
    return lambda function=report, **options: app.task(shared=False, base=UniqueTask, **options)(
        function
    )


def test_by_default_calls_are_equal_however_their_arguments_are_written(unique):
    task = unique()
    assert task.delay(1, a=1, b={"x": 1, "y": 2}) == task.delay(
        b={"y": 2, "x": 1}, a=1, period="day", account=1
    )
    assert len({task.delay(1), task.delay("1"), task.delay(1, "week"), task.delay(1, a=1)}) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"unique_key": "{account}"},
        {"unique_key": ["a", "{account}"]},
        {"unique_key": lambda account, period: account},
        {"unique_key": staticmethod(lambda account, period: account)},
        {"unique_key": "{self.name}{account}", "bind": True},
        {"unique_key": lambda self, account, period: account, "bind": True},
    ],
)
def test_a_key_chooses_the_arguments_that_count(unique, options):
    task = unique(bound_report if "bind" in options else report, **options)
    assert task.delay(1) == task.delay(1, "week") != task.delay(2)


def test_the_default_key_of_a_bound_task_is_its_arguments(unique):
    task = unique(bound_report, bind=True)
    assert task.delay(1) == task.delay(account=1) != task.delay(2)


def test_two_tasks_with_one_key_are_no_duplicates_of_each_other(unique):
    one, two = (unique(name=name, unique_key="{account}") for name in ("one", "two"))
    assert one.delay(1) != two.delay(1)


def test_long_arguments_that_differ_at_their_end_are_told_apart(unique):
    task = unique()
    assert task.delay("x" * 5000) == task.delay("x" * 5000) != task.delay("x" * 5001)


def test_an_argument_with_no_stable_text_is_refused(unique):
    with pytest.raises(ValueError, match="differs between processes"):
        unique().delay(object())


def test_a_key_that_gives_no_names_is_refused(unique):
    with pytest.raises(ValueError, match="unique_key gave no names"):
        unique(unique_key=lambda account: []).delay(1)


def test_wrong_arguments_are_refused_even_if_their_key_is_queued(unique):
    task = unique(unique_key="{account}")
    task.delay(1)
    with pytest.raises(TypeError, match=r"report\(\) takes"):
        task.delay(1, 2, 3)


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("unique_until", "end", 'unique_until must be "start" or "finish"'),
        ("unique_for", 0, "unique_for must be from"),
        ("unique_for", "1h", "unique_for must be a number"),
        ("unique_using", None, "unique_using must be a DLOCK alias"),
        ("unique_key", "{acount}", "not one of the function's arguments"),
        ("unique_on", ["account"], "has no option unique_on"),
    ],
)
def test_a_bad_option_is_refused_by_name(unique, option, value, words):
    with pytest.raises((TypeError, ValueError), match=words):
        unique(bound_report, bind=True, **{option: value})
