"""The samples in the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
#: The first line of a sample that is a whole file. tests/stack runs those, as part of a project.
FILE_NAME = re.compile(r"# ([\w/]+\.py)\n")


def blocks_in(page, heading=None):
    """The Python blocks of a page, or of the section under one of its headings."""
    text = (ROOT / page).read_text()
    if heading:
        text = re.split(rf"^#+ {re.escape(heading)}\n", text, flags=re.MULTILINE)[1]
        text = re.split(r"^##+ ", text, flags=re.MULTILINE)[0]
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def samples(page, heading=None):
    blocks = blocks_in(page, heading)
    assert blocks, f"{page} has no such sample."
    return blocks


def sample_files(page):
    return {name[1]: block for block in samples(page) if (name := FILE_NAME.match(block))}


def run_samples(page, heading=None, **names):
    """Run them in order in one namespace, and return it."""
    namespace = {"__name__": re.sub(r"\W", "_", page), **names}
    for block in samples(page, heading):
        if not FILE_NAME.match(block):
            exec(compile(block, page, "exec"), namespace)
    return namespace
