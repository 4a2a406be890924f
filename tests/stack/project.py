"""A user's project in a temporary directory: a site from sites/, with the manual's files added."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

from lab import WebServer
from lab.processes import kill_tree
from lab.web import REPOSITORY
from tests.settings import TEMPLATES
from tests.support.docs import sample_files

SITES = Path(__file__).parent / "sites"


class Project:
    def __init__(self, directory, stack, site, pages, **settings):
        self.directory = shutil.copytree(SITES / site, directory / site)
        self.settings = {"TEMPLATES": TEMPLATES, **settings}
        self._stack = stack
        for page in pages:
            for name, source in sample_files(page).items():
                (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
                (self.directory / name).write_text(source)
        for package in self.directory.glob("*/"):
            (package / "__init__.py").touch()

    def manage(self, *arguments):
        process = self.start(*arguments, stdout=subprocess.PIPE)
        printed, _ = process.communicate(timeout=100)
        assert process.returncode == 0
        return printed

    def call(self, function, *args):
        """Call `module.function` in a process of the project, and return its result."""
        module = function.rpartition(".")[0]
        script = f"import json, {module}; print(json.dumps({function}(*{args!r})))"
        return json.loads(self.manage("shell", "--verbosity=0", "--command", script))

    def start(self, *arguments, **options):
        command = [sys.executable, "-m", "django", *arguments]
        environment = {**os.environ, **self._environment()}
        process = subprocess.Popen(command, cwd=self.directory, env=environment, **options)
        self._stack.enter_context(process)
        self._stack.callback(lambda: process.poll() is None and kill_tree(process.pid))
        return process

    def serve(self):
        app = "django.core.wsgi:get_wsgi_application()"
        server = WebServer(app, workers=2, threads=8, env=self._environment(), cwd=self.directory)
        self._server = self._stack.enter_context(server)

    def request(self, method, path, data=None, **headers):
        """The response, with its body in `text`."""
        headers["Content-Type"] = "application/x-www-form-urlencoded"
        with closing(HTTPConnection(self._server.host, self._server.port, timeout=60)) as link:
            link.request(method, path, urlencode(data or {}), headers)
            response = link.getresponse()
            response.text = response.read().decode()
        return response

    def _environment(self):
        variables = {"DJANGO_SETTINGS_MODULE": "config", "FROM_TEST": json.dumps(self.settings)}
        return {**variables, "PYTHONPATH": str(REPOSITORY)}
