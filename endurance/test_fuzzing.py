"""Any stored run gives a verdict or a clear error, within 1 GB. The default tests fuzz the other parsers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import support


@pytest.mark.timeout(3600)
def test_damaged_run_folders(folder, repeats):
    argv = [sys.executable, Path(__file__).with_name("fuzzer.py"), str(repeats(5000))]
    env = {**os.environ, "PYTHONPATH": os.path.dirname(support.__file__)}
    done = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"seed {done.stdout.split()[-1:]}: {done.stderr[-3000:]}"
