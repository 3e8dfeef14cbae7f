import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import hangproof
from hangproof import cli
from support import PRELUDE, write_job

pytest.register_assert_rewrite("recordings")


@pytest.fixture(scope="session")
def kept_modules():
    """pytester forgets the modules that an inner session imports, though their packages keep them.

    That breaks any later session. Also, the fork servers must outlive it, and torch cannot be imported twice.
    """
    plugin = [f"hangproof.plugin.{name}" for name in ("parent", "job", "baseline")]
    for module in ("torch", *plugin, "hypothesis.strategies", "coverage"):
        importlib.import_module(module)


@pytest.fixture
def pytester(kept_modules, pytester):
    return pytester


@pytest.fixture(scope="session")
def warm_python():
    """A command to use in place of `python`, where torch's import is not what is tested."""
    program = str(Path(__file__).with_name("warm_python.py"))
    with tempfile.TemporaryDirectory() as folder:  # pytest's folders can be too long for a socket's address
        address = os.path.join(folder, "socket")
        with subprocess.Popen(
            [sys.executable, program, "serve", address],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            cwd=folder,
        ) as server:
            assert server.stdout.readline() == b"ready\n"
            yield [sys.executable, "-I", "-S", program, "run", address]


@pytest.fixture
def warm_command(tmp_path, monkeypatch, capfd):
    """The `hangproof` command, run in this process and a new working folder, so that its fork servers stay warm."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        capfd.readouterr()
        status = cli.main(list(map(str, args)))
        return subprocess.CompletedProcess(args, status, *capfd.readouterr())

    return run


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """Watch a command in a new working folder."""
    monkeypatch.chdir(tmp_path)
    return lambda command, **options: hangproof.watch(command, check=False, **{"timeout": 150, **options})


@pytest.fixture
def run_job(tmp_path, monkeypatch):
    """Write a script into a new working folder, and run it."""
    monkeypatch.chdir(tmp_path)

    def run(body, nproc=2, prelude=PRELUDE, **options):
        return hangproof.run(
            write_job(tmp_path, body, prelude), nproc, check=False, **{"timeout": 90, **options}
        )

    return run
