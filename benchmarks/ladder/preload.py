"""Imported once by the fork server, so that each buyer starts in milliseconds."""

import importlib
from contextlib import suppress

import django

django.setup()
importlib.import_module("benchmarks.ladder.buyers")
with suppress(ImportError):
    importlib.import_module("redis")
