import pytest

import hangproof
from support import PRELUDE, write_job

pytest.register_assert_rewrite("recordings")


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
