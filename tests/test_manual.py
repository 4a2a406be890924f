"""The manual's samples run, and its reference and links are complete."""

import dataclasses
import inspect
import re
import sys
from types import SimpleNamespace

import pytest
from django.utils.module_loading import import_string

import django_dlock
from django_dlock import distributed_lock, held_locks, signals
from django_dlock.core.settings import DATABASE, QUORUM, REDIS, build
from tests.contract.test_model import follow_the_model
from tests.support.docs import ROOT, run_samples, samples
from tests.support.locks import is_free


@pytest.mark.parametrize(
    "page", ["README.md", "docs/kinds.md", "docs/reference.md", "docs/migrating.md"]
)
def test_the_samples_run_and_leave_nothing_held(page, sqlite, memory_store):
    run_samples(page)
    assert not held_locks()


@pytest.mark.parametrize("page", ["README.md", "docs/backends.md"])
def test_the_sample_settings_work(page, sqlite, servers, redis_store, settings):
    for block in [block for block in samples(page) if "DLOCK =" in block]:
        chosen = {"CACHES": settings.CACHES}
        exec(block.replace("localhost:6379", f"127.0.0.1:{servers.redis.port}"), chosen)
        settings.CACHES, settings.DLOCK = chosen["CACHES"], chosen["DLOCK"]
        with distributed_lock("a"):
            assert not is_free("a")


def test_the_settings_for_several_servers_are_accepted(settings):
    """Their hosts do not exist, and building a backend contacts none."""
    for block in samples("docs/failures.md"):
        chosen = {"CACHES": dict(settings.CACHES)}
        exec(block, chosen)
        settings.CACHES, settings.DLOCK = chosen["CACHES"], chosen["DLOCK"]
        assert build("default", {}).stores


def test_the_sample_backend_follows_the_model(settings, monkeypatch):
    monkeypatch.setitem(
        sys.modules, "sample", SimpleNamespace(**run_samples("docs/architecture.md"))
    )
    settings.DLOCK = {"default": {"BACKEND": "sample.DictBackend"}}
    follow_the_model()
    with distributed_lock("a"):
        assert not is_free("a")


def test_the_reference_names_everything_public():
    names = [
        *django_dlock.__all__,
        *signals.__all__,
        *inspect.signature(distributed_lock).parameters,
    ]
    names += [field.name for field in dataclasses.fields(django_dlock.LockInfo)]
    names += [
        name for path in (DATABASE, REDIS, QUORUM) for name in import_string(path).option_types
    ]
    page = (ROOT / "docs/reference.md").read_text()
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []


def test_every_link_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
