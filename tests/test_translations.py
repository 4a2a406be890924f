import gettext
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import django_dlock

CATALOGUE = "locale/zh_Hans/LC_MESSAGES/django"


def entries(path):
    with path.open("rb") as file:
        return {**gettext.GNUTranslations(file)._catalog, "": "the header"}


@pytest.mark.skipif(not shutil.which("msgfmt"), reason="On Debian: apt install gettext")
def test_every_string_is_translated_and_compiled(tmp_path):
    package = Path(django_dlock.__file__).parent
    copy = shutil.copytree(package, tmp_path / "copy", ignore=shutil.ignore_patterns("*.pyc"))
    options = {"cwd": copy, "env": {"PATH": str(Path(shutil.which("msgfmt")).parent)}}
    # -P keeps the package's celery.py from hiding the real one.
    extract = [sys.executable, "-P", "-m", "django", "makemessages", "--locale=zh_Hans"]
    subprocess.run(extract, check=True, **options)
    build = ["msgfmt", "--check-format", "--statistics", f"{CATALOGUE}.po", "-o", "fresh.mo"]
    counts = subprocess.run(build, check=True, capture_output=True, text=True, **options).stderr
    assert counts.split()[1:] == ["translated", "messages."]
    assert entries(copy / "fresh.mo") == entries(package / f"{CATALOGUE}.mo")
