"""From what a user writes as a key to names that are the same in every process."""

import dataclasses
import datetime
import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping, Set, ValuesView
from decimal import Decimal
from enum import Enum
from functools import partial
from string import Formatter
from typing import Any

from django.db.models import Model, QuerySet
from django.utils.functional import Promise

LONGEST_NAME = 2000
MOST_KEYS = 1000
#: What a stored name begins with if it has a scope.
RESERVED = "\x1escope\x1e"

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
#: Computes something from the arguments of a call.
FromCall = Callable[[Arguments, Keywords], Any]

_formatter = Formatter()

#: An annotation may name what only a type checker imports.
signature_of = partial(inspect.signature, annotation_format=Format.FORWARDREF)


class BadName(ValueError):
    """A name that is missing, empty or too long, which in a view is the request's fault."""


def literal_names(key: object) -> tuple[str, ...]:
    """The names of a key that is no template, in the order in which everybody takes them."""
    if type(key) is str and 0 < len(key) <= LONGEST_NAME and RESERVED not in key:
        return (key,)
    names = sorted({_name(each) for each in _listed(key)})
    if len(names) > MOST_KEYS:
        raise BadName(f"key may list {MOST_KEYS} names, not {len(names)}.")
    return tuple(names)


def names_from_call(key: object, signature: inspect.Signature) -> FromCall:
    """Compile a decorator's key. The result gives the names for a call's arguments."""
    if callable(key) and not isinstance(key, Model):
        return _with_defaults(key, signature)
    parts = [_template(each, signature) for each in _listed(key)]
    if not parts:
        raise ValueError("key lists no names, so the function would never be locked.")
    if len(parts) == 1:
        [only] = parts
        return lambda args, kwargs: literal_names(only(args, kwargs))
    return lambda args, kwargs: literal_names([part(args, kwargs) for part in parts])


def text(value: Any, quote: Callable[[str], str] = str) -> str:
    """A value's text in a name. Strings inside a container are quoted, to keep them apart."""
    if type(value) is int:
        return str(value)
    if isinstance(value, Enum):
        return text(value.value, quote)
    if isinstance(value, str):
        return quote(value)
    if isinstance(value, Model):
        if value.pk is None or value._state.adding:
            raise ValueError(f"key cannot use an unsaved {value._meta.label}: save it first.")
        model = value._meta.concrete_model or value
        return f"{model._meta.label_lower}:{text(value.pk)}"
    if isinstance(value, Mapping):
        pairs = value.lists() if hasattr(value, "lists") else value.items()  # A QueryDict.
        return f"{{{', '.join(sorted(f'{text(k, repr)}: {text(v, repr)}' for k, v in pairs))}}}"
    if isinstance(value, Set):
        return f"{{{', '.join(sorted(text(each, repr) for each in value))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(text(each, repr) for each in value)}]"
    return _plain_text(value)


def _plain_text(value: Any) -> str:
    if isinstance(value, datetime.datetime) and value.tzinfo:
        return str(value.astimezone(datetime.UTC))
    if isinstance(value, Decimal):
        return f"{value.normalize():f}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        return f"{type(value).__qualname__}{text(fields)}"
    if isinstance(value, QuerySet | Promise) or re.search(r" at 0x[0-9a-fA-F]+", str(value)):
        raise ValueError(
            f"key cannot use a {value.__class__.__name__}: its text differs between processes. "
            "Use one of its fields, such as an id."
        )
    return str(value)


def lists_keys(key: object) -> bool:
    return isinstance(key, (list, tuple, range, Set, ValuesView, Iterator, QuerySet))


def _listed(key: Any) -> list[Any]:
    return list(key) if lists_keys(key) else [key]


def _name(key: object) -> str:
    if key is None or isinstance(key, bool) or (callable(key) and not isinstance(key, Model)):
        raise TypeError(f"key must be text, a saved model instance or a list of them, not {key!r}.")
    name = key.decode() if isinstance(key, bytes) else text(key)
    if not 0 < len(name) <= LONGEST_NAME:
        raise BadName(f"key must give from 1 to {LONGEST_NAME} characters, not {len(name)}.")
    if name.startswith(RESERVED):
        raise BadName(f"key cannot begin with {RESERVED!r}, which marks a tenant's name.")
    return name


def _with_defaults(key: Callable[..., Any], signature: inspect.Signature) -> FromCall:
    """Call a key function as the function was called, plus the defaults that it has a use for."""
    accepted = signature_of(key).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in accepted.values())
    defaults = [
        (_position(signature, name), name, each.default)
        for name, each in signature.parameters.items()
        if each.default is not each.empty and (takes_any or name in accepted)
    ]

    def names(args: Arguments, kwargs: Keywords) -> tuple[str, ...]:
        omitted = {name: default for position, name, default in defaults if position >= len(args)}
        return literal_names(key(*args, **{**omitted, **kwargs}))

    return names


def _template(key: object, signature: inspect.Signature) -> FromCall:
    if not isinstance(key, str):
        name = _name(key)
        return lambda _args, _kwargs: name
    try:
        pieces = list(_formatter.parse(key))
    except ValueError as error:
        raise ValueError(f"key {key!r} is not a valid template: {error}.") from None
    parts = [
        (literal, None if field is None else _field(key, field, spec or "", conversion, signature))
        for literal, field, spec, conversion in pieces
    ]

    def render(args: Arguments, kwargs: Keywords) -> str:
        name = ""
        for literal, field in parts:
            name += literal + field(args, kwargs) if field else literal
        return name

    return render


def _field(
    key: str, field: str, spec: str, conversion: str | None, signature: inspect.Signature
) -> FromCall:
    root = re.split(r"[.\[]", field)[0]
    argument = _argument(key, root, signature)

    def render(args: Arguments, kwargs: Keywords) -> str:
        value = argument(args, kwargs)
        if field != root:
            try:
                value = _formatter.get_field(field, (), {root: value})[0]
            except (AttributeError, LookupError, TypeError) as error:
                # A missing item, as in {request.data[product]}, is the caller's fault.
                kind = BadName if isinstance(error, LookupError) else ValueError
                raise kind(f"key {key!r} cannot read {{{field}}}: {error!r}.") from error
        canonical = text(value)
        if not (spec or conversion):
            return canonical
        if isinstance(value, datetime.datetime) and value.tzinfo:
            value = value.astimezone(datetime.UTC)
        elif not isinstance(value, int | float | Decimal | datetime.date | datetime.time):
            value = canonical
        return format(_formatter.convert_field(value, conversion), spec)

    return render


def _argument(key: str, name: str, signature: inspect.Signature) -> FromCall:
    """Read one argument of a call. Binding the whole signature would cost more than the lock."""
    parameters = signature.parameters
    parameter = parameters.get(name)
    if parameter and parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        empty: Any = () if parameter.kind is parameter.VAR_POSITIONAL else {}
        return lambda args, kwargs: signature.bind(*args, **kwargs).arguments.get(name, empty)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if not parameter and not (takes_any and name.isidentifier()):
        known = ", ".join(parameters) or "it has none"
        raise ValueError(
            f"key {key!r}: {{{name}}} is not one of the function's arguments ({known})."
        )
    position = _position(signature, name)
    default = parameter.default if parameter else signature.empty

    def read(args: Arguments, kwargs: Keywords) -> Any:
        value = args[int(position)] if position < len(args) else kwargs.get(name, default)
        if value is signature.empty:
            error = TypeError if parameter else ValueError
            raise error(f"key {key!r} needs the argument {name!r}, which this call does not have.")
        return value

    return read


def _position(signature: inspect.Signature, name: str) -> float:
    for position, each in enumerate(signature.parameters.values()):
        if each.name == name and each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            return position
    return float("inf")
