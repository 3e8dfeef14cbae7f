"""The plugin uses pytest's private names, so it is tested on both ends of the range that it supports."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from hangproof.plugin import versions

HERE = Path(__file__).parent
TESTS = "@pytest.mark.ranks(2)\ndef test_marked(): ...\ndef test_plain(): ..."


@pytest.mark.parametrize("version", [f"{versions.OLDEST - 1}.4.4", f"{versions.NEWEST + 1}.0.0rc1"])
def test_another_pytest_fails_the_marked_tests_and_says_why(project, monkeypatch, version):
    monkeypatch.setattr(pytest, "__version__", version)
    result = project(TESTS).runpytest()
    result.assert_outcomes(errors=1, passed=1)
    result.stdout.fnmatch_lines([f"hangproof works with pytest 8 to 9, and this is pytest {version}. Run*"])


@pytest.mark.releases
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "pins",
    [[f"pytest=={versions.OLDEST}.0.0", "pluggy==1.3.0"], [f"pytest<{versions.NEWEST + 1}", "pluggy"]],
    ids=["oldest_pytest", "newest_pytest"],
)
def test_the_plugins_tests_pass_on(pins, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site"]
    subprocess.run([*install, *pins], check=True)
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    used = [sys.executable, "-c", "import pytest; print(pytest.__file__)"]
    assert str(tmp_path) in subprocess.check_output(used, env=env, text=True)
    options = ["-m", "not (slow or exhaustive or releases)", f"--basetemp={tmp_path / 'inner'}"]
    subprocess.run([sys.executable, "-m", "pytest", HERE, *options], env=env, check=True)
