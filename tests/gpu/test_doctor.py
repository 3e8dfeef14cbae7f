"""`hangproof doctor`, on this machine and on machines that are made to be broken."""

import re

import pytest
import torch

from hangproof import cli
from hangproof.doctor import checks
from hangproof.model.job import Job, Limits, Script
from hangproof.report.doctor import as_text
from support import write_job


@pytest.mark.slow
def test_it_describes_this_machine_and_runs_an_all_reduce(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert cli.main(["doctor"]) == 0
    said = capsys.readouterr().out
    for line in (
        rf"versions +Python 3.*torch {re.escape(torch.__version__)}",
        "backends +gloo",
        "GPUs +0 found",
        r"shared memory +\d+ MiB free",
        "all-reduce +gloo, 2 ranks, CPU: ok",
        "all-reduce +NCCL between GPUs: not run.*2 needed, 0 found",
        "ranks start by +fork",
        r"gloo uses +(?!unknown)\S+ \([\da-f.:]+\)",
    ):
        assert re.search(f"^{line}", said, re.MULTILINE), said

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-card")
    assert cli.main(["doctor"]) == 1
    said = capsys.readouterr().out
    assert re.search("CPU: FAILED\n.*no-such-card.*\n +GLOO_SOCKET_IFNAME=lo helped", said), said


@pytest.mark.slow
def test_it_says_which_setting_ends_a_stall(tmp_path, monkeypatch):
    monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)
    script = write_job(tmp_path, prelude="", body="""
        import os, torch
        from hangproof.rank import checkup, queued
        queued.install()
        queued.DEVICE.links_work = os.environ.get("NCCL_P2P_DISABLE") == "1"
        checkup.main("queued", "cpu", "unused")
    """)  # fmt: skip
    job = Job(Script(str(script)), limits=Limits(60, 1), cwd=tmp_path)
    found = []
    assert not checks.run(checks.Check("the test backend", job, checks.NCCL_REMEDIES), found.append)
    failed, why, remedy = "\n".join(map(as_text, found)).splitlines()
    assert failed.endswith("the test backend: FAILED")
    assert "agreed on all_reduce, the first queued collective" in why
    assert remedy.split()[:2] == ["NCCL_P2P_DISABLE=1", "helped:"]


def test_a_bad_timeout_is_refused(capsys):
    assert cli.main(["doctor", "--timeout", "0"]) == 2
    assert "timeout must be a positive number" in capsys.readouterr().err
