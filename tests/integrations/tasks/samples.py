"""The Python samples of docs/celery.md, as modules."""

import importlib
import re

from tests.support.docs import ROOT, blocks_in

PAGE = "docs/celery.md"


def samples():
    """By the heading that they stand under."""
    headings = re.findall(r"^## (.*)", (ROOT / PAGE).read_text(), re.MULTILINE)
    return {title: "\n".join(blocks) for title in headings if (blocks := blocks_in(PAGE, title))}


def load(title, directory, monkeypatch):
    """Import a sample, and let workers that start afterwards import it too."""
    name = "sample_" + re.sub(r"\W", "_", title.lower())
    (directory / f"{name}.py").write_text(samples()[title])
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setenv("PYTHONPATH", str(directory))
    return importlib.import_module(name)
