"""A stored run gives the verdict that it gave live, without its source."""

import shutil
from pathlib import Path

import pytest

from hangproof.model.verdict import as_json
from support import command, report_in

JOBS = {
    "pass": "dist.barrier()\n",
    "hang": "for _ in range(2):\n    if rank == 1:\n        dist.all_reduce(x)\n    dist.barrier()\n",
    "crash": "assert rank == 0\ndist.barrier()\n",
    "desync": "sums = {k: x.clone() for k in 'ab'[:: rank or -1]}\nfor k in sums:\n    dist.all_reduce(sums[k])\n",
    "stall": "time.sleep(999 * rank)\ndist.barrier()\n",
}


@pytest.mark.parametrize("kind", JOBS)
def test_the_same_verdict_from_a_folder_that_was_moved(run_job, tmp_path, kind):
    live = as_json(run_job(JOBS[kind], stall=2 if kind == "stall" else 60))
    assert live["outcome"] == kind.replace("stall", "hang")
    shutil.move(live["run_dir"], tmp_path / "moved")
    (tmp_path / "job.py").unlink()
    done = command("explain", "--out", "again", "moved", cwd=tmp_path)
    assert done.returncode == (kind != "pass")
    again = report_in(tmp_path / "again")
    for name in live.keys() - {"run_dir", "report", "exit_codes"}:
        assert again[name] == live[name]
    assert done.stdout.splitlines()[:-1] == live["report"].splitlines()[:-1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("node.json", "{", "is damaged"), ("run.json", '{"format": 2, "backend": null}', "has format 2")],
)
def test_a_file_that_cannot_be_read_is_named(run_job, tmp_path, name, content, message):
    (Path(run_job(JOBS["pass"]).run_dir) / name).write_text(content)
    done = command("explain", ".", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"{name} {message}" in done.stderr


def test_a_ledger_that_was_copied_in_part_is_no_pass(run_job, tmp_path):
    next(Path(run_job(JOBS["pass"]).run_dir).glob("ledgers/rank-1-*.records")).write_bytes(b"")
    done = command("explain", ".", cwd=tmp_path)
    assert (done.returncode, "the ledger is cut short" in done.stdout) == (2, True)
