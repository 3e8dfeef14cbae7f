"""What a run folder may hold, and when one is deleted."""

import json
import os
import shlex
import struct
import time
from pathlib import Path

import pytest

import histories
from hangproof.model.frames import Frame
from hangproof.model.history import CallSite
from hangproof.runs import metadata, pruning, redaction
from hangproof.runs.folder import RunFolder, prepare_out
from stored_runs import copy_of

LAST_WEEK = time.time() - 7 * 24 * 3600


def test_no_secret_and_no_tensor_is_stored(run_job, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    monkeypatch.setenv("NCCL_SITE_LOGIN", "hunter-one")
    body = """
        x = torch.full((64,), 48271.5)
        dist.broadcast(x, 0)
        dist.all_gather_object([None, None], os.environ["HF_TOKEN"])
        dist.broadcast(x, src=rank)
    """
    args = ["--wandb-key", "hunter-three", "hunter-two"]
    folder = Path(run_job(body, env={"HF_TOKEN": "hunter-two"}, args=args).run_dir)
    everything = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    assert b"hunter" not in everything
    assert struct.pack("f", 48271.5) not in everything
    environment = json.loads((folder / "run.json").read_text())["environment"]
    assert environment["NCCL_DEBUG"] == "WARN"
    assert environment.keys() <= redaction.ALLOWED_VARIABLES


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("--secret-key hunter --key hunter --token_value=hunter", "--secret-key ? --key ? --token_value=?"),
        ("--plain-name hunter hunter -phunter db.login=hunter", "--plain-name ? ? ? db.login=?"),
        ("""--config '{"key": "hunter"}' -H 'Authorization: Bearer hunter'""", "--config ? -H ?"),
        ("https://me:hunter@host/data --data=https://host/x?sig=hunter", "? --data=?"),
        (
            "--pin 1234 --password test --account 123456789 PASSWORD=1234",
            "--pin ? --password ? --account ? PASSWORD=?",
        ),
        ("hunter== --token hunter=2 --token -ab $hunter", "? --token ? --token ? ?"),
        ("train.py -m hunter --out hunter/run", "train.py -m ? --out ?"),
        ("sh -c 'A=hunter sh train.py --a \"b hunter\"&wait'", "sh -c 'A=? sh train.py --a ?&wait'"),
        (
            "sh -c 'for r in 0 1; do RANK=$r NCCL_DEBUG=INFO sh train.py; done'",
            "sh -c 'for ? in 0 1; do RANK=$r NCCL_DEBUG=INFO sh train.py; done'",
        ),
        (
            "train.py --max-tokens 5 trainer.lr=1e-4 --use-auth --pin-memory true --devices 0,1 --backend=nccl",
            None,
        ),
        ("sh -m torch.distributed.run --nnodes 1:4 --rdzv-endpoint node-3:29400 -m package.train", None),
    ],
)
def test_a_command_is_stored_with_only_what_is_harmless(tmp_path, given, kept):
    (tmp_path / "train.py").touch()
    expected = shlex.split(kept.replace("?", "REDACTED") if kept else given)
    assert redaction.without_secrets(shlex.split(given), tmp_path) == expected


def test_the_versions_are_those_of_the_python_that_the_job_ran(tmp_path):
    site = tmp_path / "lib/python3.9/site-packages"
    (site / "torch-2.4.1.dist-info").mkdir(parents=True)
    history, folder = histories.new_history(1), RunFolder(tmp_path)
    stack = (
        Frame("/job.py", 1, "main"),
        Frame(f"{site}/torch/distributed/c10d_logger.py", 1, "wrapper", "torch"),
    )
    histories.call(history, 0, "barrier", histories.group_of(0)).site = CallSite(stack)
    folder.write("run.json", {"backend": None})
    metadata.correct_versions(folder, [history])
    versions = metadata.read(folder).versions
    assert (versions["python"], versions["torch"]) == ("3.9", "2.4.1")


@pytest.fixture
def runs(tmp_path):
    """Eight runs from last week, and then as many newer ones as are always kept."""
    runs = tmp_path / ".hangproof/runs"
    runs.mkdir(parents=True)
    for number in range(1, 9):
        copy_of("format-1", tmp_path).rename(runs / f"{number:04}")
    for number in range(9, 9 + pruning.KEPT_RUNS):
        (runs / f"{number:04}").mkdir()
    return runs


def age(parent):
    for folder in parent.iterdir():
        os.utime(folder, (LAST_WEEK, LAST_WEEK))


def test_only_old_runs_that_are_wholly_ours_are_pruned(run_job, runs, tmp_path):
    (runs / "0002/notes.txt").write_text("mine")
    (runs / "0003/ledgers/core").write_text("mine")
    (runs / "0004/report.html").write_text("another tool's")
    prepare_out(runs / "0005")
    (runs / "0006").rename(tmp_path / "elsewhere")
    (runs / "0006").symlink_to(tmp_path / "elsewhere")
    copy_of("format-1", tmp_path).rename(runs / "run-0001")
    age(runs)
    os.utime(runs / "0006", (LAST_WEEK, LAST_WEEK), follow_symlinks=False)
    os.utime(runs / "0007")
    before = set(tmp_path.rglob("*"))
    run_job("dist.barrier()\n")
    assert {path.relative_to(runs).parts[0] for path in before - set(tmp_path.rglob("*"))} == {"0001", "0008"}
    assert not (runs / "0001").exists()


def test_nothing_is_pruned_in_a_folder_that_the_user_named(run_job, runs):
    age(runs)
    run_job("dist.barrier()\n", out=runs)
    assert (runs / "0001/run.json").exists()


def test_a_real_run_is_pruned_once_enough_have_followed(run_job, tmp_path):
    folder = Path(run_job("assert rank == 0\ndist.barrier()\n").run_dir)
    for number in range(2, pruning.KEPT_RUNS + 2):
        age(folder.parent)
        pruning.prune(folder.parent)
        assert (folder / "report.html").exists()
        (folder.parent / f"{number:04}").mkdir()
    pruning.prune(folder.parent)
    assert not folder.exists()
