"""A replay fails where what is stored no longer stands for the job."""

from pathlib import Path

import pytest

import recordings
from recordings import Recording


@pytest.fixture
def recorded(run_job, tmp_path, monkeypatch):
    monkeypatch.setattr(recordings, "RECORDED", tmp_path / "recorded")
    recording = Recording("case", "the script")
    recording.replay(lambda: run_job("dist.broadcast(x, src=rank)\n"), tmp_path, record="runs")
    return recording


def test_a_changed_job_must_be_recorded_again(recorded, tmp_path):
    with pytest.raises(pytest.fail.Exception, match=r"the job has changed .* run `make record`"):
        Recording("case", "another script").replay(None, tmp_path / "later", record=None)


def test_a_changed_report_fails(recorded, tmp_path):
    recorded.report.write_text(recorded.report.read_text().replace("rank 1", "rank 0"))
    with pytest.raises(AssertionError, match="make record-reports"):
        recorded.replay(None, tmp_path / "later", record=None)


def test_no_local_path_is_stored(recorded, tmp_path):
    stored = b"".join(path.read_bytes() for path in (tmp_path / "replayed").rglob("*.*"))
    assert b"/recorded/project/job.py" in stored
    for folder in (tmp_path, Path(pytest.__file__).parents[1]):
        assert bytes(folder) not in stored
