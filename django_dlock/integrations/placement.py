"""Refusing a lock above a decorator that has handed the bare function to whatever will run it."""

import weakref
from types import FunctionType
from typing import Any

from django.dispatch import Signal

#: The objects that stand for a task, by package and class, and the decorators that make them.
TASK_CLASSES = {
    ("celery", "Proxy"): "@shared_task or @task",
    ("celery", "Task"): "@shared_task or @task",
    ("django", "Task"): "@task",
    ("django_tasks", "Task"): "@task",
    ("dramatiq", "Actor"): "@actor",
    ("huey", "TaskWrapper"): "@task or @periodic_task",
}


def task_decorator(target: object) -> str | None:
    """By its class's name, because touching a shared task's proxy finalises the Celery app."""
    classes = ((cls.__module__.partition(".")[0], cls.__name__) for cls in type(target).__mro__)
    return next(filter(None, map(TASK_CLASSES.get, classes)), None)


def refuse_if_registered(target: Any) -> None:
    while target is not None:
        is_function = type(target) is FunctionType
        if decorator := _function_decorator(target) if is_function else task_decorator(target):
            raise TypeError(
                f"@distributed_lock must stand below {decorator}, directly above the function. "
                "Above it, the function would run unlocked."
            )
        target = vars(target).get("__wrapped__") if is_function else None


def _function_decorator(function: Any) -> str | None:
    if hasattr(function, "_ninja_operation"):
        return "django-ninja's @api.post and its like"
    if hasattr(function, "call_local"):
        return "huey's @on_commit_task"
    if any(map(_belongs_to_a_signal, weakref.getweakrefs(function))):
        return "@receiver"
    return None


def _belongs_to_a_signal(reference: Any) -> bool:
    callback = reference.__callback__
    if isinstance(callback, weakref.finalize) and (details := callback.peek()):  # Django 5.2
        callback = details[1]
    return isinstance(getattr(callback, "__self__", None), Signal)
