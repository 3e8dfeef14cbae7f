import pytest

import hangproof
from support import PRELUDE, write_job


@pytest.fixture
def run_job(tmp_path, monkeypatch):
    """Write a script into a new working folder, and run it."""
    monkeypatch.chdir(tmp_path)

    def run(body, nproc=2, prelude=PRELUDE, **options):
        return hangproof.run(
            write_job(tmp_path, body, prelude), nproc, check=False, **{"timeout": 90, **options}
        )

    return run
