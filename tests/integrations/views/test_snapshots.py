"""Whether a value of any kind of field has been changed since it was loaded."""

import pickle
from array import array
from dataclasses import dataclass

import pytest
from django.core.files import File

from django_dlock.db.snapshots import is_changed, take


@dataclass
class Address:
    street: str


class Vector(array):
    """Like NumPy's arrays, it has no plain answer to == and a repr that leaves items out."""

    __hash__ = None

    def __eq__(self, other):
        raise ValueError("ambiguous")

    __ne__ = __eq__

    def __repr__(self):
        return "Vector(...)"


KINDS = {
    "dict": (lambda: {"a": []}, lambda value: value["a"].append(1)),
    "set": (lambda: {"a"}, lambda value: value.add("b")),
    "file": (lambda: File(None, "old.png"), lambda value: setattr(value, "name", None)),
    "binary": (lambda: memoryview(bytearray(b"a")), lambda value: value.__setitem__(0, 0)),
    "object": (lambda: Address("High Street"), lambda value: setattr(value, "street", "")),
    "vector": (lambda: Vector("d", [1, 2]), lambda value: value.reverse()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_in_place_is_seen_also_after_a_stay_in_a_cache(kind):
    make, change = KINDS[kind]
    values = {"field": make()}
    stored = take(values, values)
    cached = pickle.loads(pickle.dumps(stored))
    assert not is_changed({"field": make()}, cached, "field")
    change(values["field"])
    assert is_changed(values, stored, "field")


def test_a_files_name_is_the_file():
    stored = take({"avatar": "me.png"}, ["avatar"])
    assert not is_changed({"avatar": File(None, "me.png")}, stored, "avatar")
