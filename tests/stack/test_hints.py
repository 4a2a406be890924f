import subprocess
import sys
from pathlib import Path

from tests.support.docs import ROOT


def test_mypy_knows_what_a_locked_function_returns(tmp_path):
    options = ["--config-file=", "--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    command = [sys.executable, "-m", "mypy", *options, Path(__file__).with_name("typed_calls.py")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.stdout.startswith("Success"), result.stdout + result.stderr
