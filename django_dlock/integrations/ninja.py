"""django-ninja, which hides its operations from the URLconf and handles their exceptions itself."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django_dlock.errors import LockError
from django_dlock.integrations import refusals

#: Set on a request that has passed LockMiddleware, and on an error that a locked operation raises.
WANTS_ANSWER = "_dlock_wants_answer"


def prepare(wrapper: Any, on_operation: Callable[[], None]) -> None:
    """Make a locked function fit to be an operation, and say so if it becomes one."""

    def contribute(_operation: object) -> None:
        answer_refusals()
        on_operation()

    # ninja's hook for decorators. functools.wraps carries it through any that stand above.
    earlier = getattr(wrapper, "_ninja_contribute_to_operation", ())
    wrapper._ninja_contribute_to_operation = [*earlier, contribute]
    signature = wrapper.__signature__
    if "ninja" in sys.modules and "request" in signature.parameters:
        # ninja would look quoted annotations up in the wrapper's module, which is ours.
        names = getattr(inspect.unwrap(wrapper), "__globals__", {})
        parameters = [_evaluated(each, names) for each in signature.parameters.values()]
        wrapper.__signature__ = signature.replace(parameters=parameters)


def _evaluated(parameter: inspect.Parameter, names: dict[str, Any]) -> inspect.Parameter:
    if isinstance(parameter.annotation, str):
        with suppress(Exception):  # If it is an operation, ninja will say what is wrong.
            return parameter.replace(annotation=eval(parameter.annotation, names))
    return parameter


def ask_for_answer(error: Exception) -> None:
    setattr(error, WANTS_ANSWER, True)


@functools.cache
def answer_refusals() -> None:
    """Wrap the method through which every API handles exceptions, once."""
    from ninja import NinjaAPI

    original = NinjaAPI.on_exception

    @functools.wraps(original)
    def on_exception(api: Any, request: Any, error: Any) -> Any:
        setattr(request, refusals.NINJA_API, api)
        is_wanted = hasattr(error, WANTS_ANSWER) or (
            isinstance(error, LockError) and WANTS_ANSWER in vars(request)
        )
        handled = [cls for cls in api._exception_handlers if issubclass(cls, LockError)]
        if is_wanted and refusals.is_refusal(error) and not isinstance(error, tuple(handled)):
            return refusals.refusal(request, error)
        return original(api, request, error)

    NinjaAPI.on_exception = on_exception  # type: ignore[method-assign,assignment]
