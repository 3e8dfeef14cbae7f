import pytest

from recordings import Recording, name_for
from support import PRELUDE, write_job


@pytest.fixture
def replay_run(request, tmp_path, monkeypatch):
    """Judge the stored run of this test's `job`. `run` is called only to record it."""
    monkeypatch.chdir(tmp_path)

    def replay(job, run):
        return Recording(name_for(request.node), job).replay(run, tmp_path, request.config.option.record)

    return replay


@pytest.fixture
def replay_job(replay_run, run_job, tmp_path):
    """As `run_job`, from a stored run."""

    def replay(body, nproc=2, prelude=PRELUDE, **options):
        script = write_job(tmp_path, body, prelude).read_text()
        return replay_run((script, nproc, options), lambda: run_job(body, nproc, prelude, **options))

    return replay


@pytest.fixture(params=[pytest.param("replayed", marks=pytest.mark.replay), "live"])
def judge_job(request):
    """The replay tests the judge and the report; the live run tests the recorder too."""
    return request.getfixturevalue("replay_job" if request.param == "replayed" else "run_job")
