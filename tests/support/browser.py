"""The system's Chromium, headless."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from lab import MissingServer


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        raise MissingServer("chromium is not installed. On Debian: apt install chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser
        browser.close()
