"""Keys give the same name in every process, or are refused."""

import dataclasses
import datetime
import enum
import uuid
from decimal import Decimal

import pytest
from django.http import QueryDict
from django.utils.functional import SimpleLazyObject
from django.utils.translation import gettext_lazy

from django_dlock import current_lease, distributed_lock
from tests.app.models import Account, SavingsAccount
from tests.support.locks import is_free


def name_of(key, value):
    return distributed_lock(key)(lambda value: current_lease().name)(value)


class Size(enum.Enum):
    LARGE = "L"


@dataclasses.dataclass
class Seat:
    row: str
    tags: set


NOON = datetime.datetime(2030, 1, 2, 12, tzinfo=datetime.timezone(datetime.timedelta(hours=9)))
TEXTS = [
    (7, "7"),
    ("7", "7"),
    (None, "None"),
    (Size.LARGE, "L"),
    (Decimal("10.50"), "10.5"),
    (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    (NOON, "2030-01-02 03:00:00+00:00"),
    ({"b": 1, "a": ("x", 2)}, "{'a': ['x', 2], 'b': 1}"),
    ({"pear", "apple", "fig"}, "{'apple', 'fig', 'pear'}"),
    (["a, b"], "['a, b']"),
    (QueryDict("b=1&a=2&a=3"), "{'a': ['2', '3'], 'b': ['1']}"),
    (Seat("F", {"y", "x"}), "Seat{'row': 'F', 'tags': {'x', 'y'}}"),
    ("{value}", "{value}"),
]


@pytest.mark.parametrize(("value", "text"), TEXTS)
def test_a_value_has_one_text(value, text):
    assert name_of("k:{value}", value) == f"k:{text}"


@pytest.mark.parametrize(
    "value",
    [
        object(),
        [object()],
        print.__call__,
        Account(),
        Account(pk=1),
        Account.objects.all(),
        gettext_lazy("x"),
    ],
    ids=lambda value: value.__class__.__name__,
)
def test_a_value_with_no_stable_text_is_refused(value):
    with pytest.raises(ValueError, match="key cannot use"):
        name_of("k:{value}", value)


def test_a_model_instance_means_the_same_wherever_it_appears(sqlite):
    account = Account.objects.create()
    name = f"app.account:{account.pk}"
    with distributed_lock(account) as lease:
        assert lease.name == name
    assert name_of("{value}", SimpleLazyObject(lambda: account)) == name
    assert name_of(lambda value: value, SavingsAccount.objects.get()) == name
    assert name_of(account, None) == name
    assert name_of("{value[0]}", [account]) == name
    assert name_of("{value.pk:05d}", account) == f"{account.pk:05d}"


@pytest.mark.parametrize(
    "key",
    [
        "{account}:{options}:{page}",
        lambda account, options, page: f"{account}:{{'a': 1, 'b': 2}}:{page}",
    ],
)
def test_every_way_to_make_a_call_gives_one_name(key):
    @distributed_lock(key)
    def sync(account, options, *, page=1):
        options.clear()
        return current_lease().name

    names = {
        sync(7, {"a": 1, "b": 2}),
        sync(7, {"b": 2, "a": 1}, page=1),
        sync(options={"a": 1, "b": 2}, account=7),
    }
    assert names == {"7:{'a': 1, 'b': 2}:1"}
    assert is_free(names.pop())


def test_fields_reach_into_variable_arguments_and_take_formats():
    @distributed_lock("{rest}|{more}|{day:%Y-%m-%d %H}|{size!r:>4}|{{x}}")
    def work(*rest, **more):
        return more and current_lease().name.split("|")

    rest, _, day, size, braces = work(1, 2, day=NOON, size=Size.LARGE)
    assert (rest, day, size, braces) == ("[1, 2]", "2030-01-02 03", " 'L'", "{x}")
    with pytest.raises(ValueError, match="needs the argument 'day'"):
        work()


def default_key():
    return current_lease().name


def test_the_default_key_is_the_functions_dotted_path():
    assert distributed_lock()(default_key)() == f"{__name__}.default_key"


def test_a_string_in_a_block_is_literal():
    with distributed_lock("{a}") as lease:
        assert lease.name == "{a}"


@pytest.mark.parametrize("key", ["{typo}", "{}", "{0}", "{value"])
def test_a_template_that_names_no_argument_is_refused_where_it_is_written(key):
    with pytest.raises(ValueError, match=r"^key "):
        distributed_lock(key)(lambda value: None)


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        ("{value}", "", ValueError),
        ("{value}", "x" * 2001, ValueError),
        ("{value.typo}", 1, ValueError),
        (lambda value: None, 1, TypeError),
    ],
)
def test_a_call_that_gives_no_good_name_is_refused(key, value, error):
    with pytest.raises(error, match=r"^key "):
        name_of(key, value)


@pytest.mark.parametrize("terms", [{}, {"atomic": True}, {"min_hold": 60}, {"limit": 2}])
def test_an_empty_list_leaves_nothing_to_lock(memory_store, sqlite, terms):
    assert distributed_lock(lambda basket: basket, **terms)(lambda basket: "ran")([]) == "ran"
    with distributed_lock([], **terms) as lease:
        lease.check()
        assert (lease.names, lease.lost, Account.objects.create().balance) == ((), False, 0)
        assert repr(lease)


def test_no_names_cannot_be_meant_for_every_call_or_be_handed_on(memory_store):
    with pytest.raises(ValueError, match="would never be locked"):
        distributed_lock([])(lambda: None)
    with pytest.raises(RuntimeError, match="nothing to hand on"):
        distributed_lock([]).acquire().detach(60)


@pytest.mark.parametrize("key", [None, lambda: "a"])
def test_a_block_needs_a_name(key):
    with pytest.raises(TypeError, match=r"^key "), distributed_lock(key):
        pass
