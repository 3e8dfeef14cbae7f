"""What the page shows of each kind of evidence, in real Chromium."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import histories
import sampled_jobs
from hangproof.cli import main
from hangproof.judge import slow_ranks
from hangproof.judge.attempts import Judged, judge
from hangproof.judge.stacks_only import diagnose_stacks
from hangproof.ledger import output
from hangproof.model.ending import Ending
from hangproof.model.notes import SlowRanks
from hangproof.runs.folder import RunFolder
from hangproof.session import pages
from hangproof.session.result import write_up
from support import by_shell, write_job

AT_ITS_END = """return [...document.querySelectorAll("#output details[open] > pre")]
    .map((pre) => pre.scrollTop > 0 && pre.scrollTop + pre.clientHeight >= pre.scrollHeight - 1)"""


def page_of(verdict):
    return Path(verdict.run_dir) / "report.html"


@pytest.mark.slow
def test_a_watched_job_keeps_its_terminal_and_the_page_has_its_output_and_first_error(tab, tmp_path):
    body = """
        print(*(f"line {number}" for number in range(9000)), sep="\\n")
        print("a terminal:", sys.stdout.isatty(), os.ttyname(1) == sys.argv[1])
        dist.barrier()
        try:
            {0: 0}[rank]
        except KeyError as error:
            raise RuntimeError("no configuration") from error
        dist.barrier()
    """
    ours, theirs = pty.openpty()
    launch = by_shell(f"{write_job(tmp_path, body)} {os.ttyname(theirs)}")
    argv = [sys.executable, "-m", "hangproof", "watch", "--out", "out", "--", *launch]
    with subprocess.Popen(argv, cwd=tmp_path, stdout=theirs, stderr=theirs), open(ours, "rb") as terminal:
        os.close(theirs)
        with pytest.raises(OSError):  # the end of a terminal's output
            while terminal.read(1 << 16):
                pass
    assert "KeyError: 1\n  That led to:" in json.loads((tmp_path / "out/report.json").read_text())["report"]
    tab.open(tmp_path / "out/report.html")
    assert tab.texts(".raised pre") == ["KeyError: 1", "RuntimeError: no configuration"]
    assert tab.texts(".raised code")[0] == "{0: 0}[rank]"
    assert tab.texts("#output summary b")[0] == "rank 1"
    printed = tab.texts("#output pre")[0]
    assert printed.startswith("(the start was not kept)") and "line 8999 a terminal: True True" in printed
    assert printed.endswith("RuntimeError: no configuration")


@settings(max_examples=25, deadline=None)
@given(st.lists(st.tuples(st.characters(codec="utf-8"), st.integers(0, 40_000)), max_size=5))
def test_a_ranks_ring_has_the_end_of_its_output(tmp_path_factory, parts):
    stem = str(tmp_path_factory.mktemp("ring") / "rank")
    writer = output.OutputWriter(stem)
    for letter, times in parts:
        writer.write(letter * times)
    whole = "".join(letter * times for letter, times in parts).encode()
    kept = output.decode(Path(stem + output.SUFFIX).read_bytes())
    assert kept == (whole[-output.SIZE :], len(whole) < output.SIZE)


def test_the_decision_the_chains_and_open_output(tab, run_job):
    body = """
        def synchronize():
            dist.barrier()
        print("step\\n" * 200)
        recall = 0.2 if rank else 0.8
        if recall < 0.5:
            synchronize()
        dist.all_reduce(x)
    """
    tab.open(page_of(run_job(body)))
    assert "`recall` is 0.8 on rank 0 and 0.2 on rank 1." in tab.texts("#answer")[0]
    chains = sorted(tab.texts("#chains li"))
    assert chains[0].startswith("rank 0 all_reduce job.py:")
    assert chains[1].startswith("rank 1 barrier job.py:") and chains[1].endswith("synchronize")
    assert tab.browser.execute_script(AT_ITS_END) == [True]


def test_a_live_stack_is_not_listed_as_a_place_that_raised(tab, run_job):
    body = """
        dist.broadcast(first := torch.tensor(os.getpid()), src=0)
        if rank == 0:
            sys.exit(0)
        while os.path.exists(f"/proc/{first.item()}"):
            time.sleep(0.01)
        dist.recv(x, 3 - rank)
    """
    tab.open(page_of(run_job(body, nproc=3)))
    titles, stacks = tab.texts("#stacks h3"), tab.texts("#stacks h3 + .branch")
    assert (titles[0], len(titles)) == ("Where it raised or exited", 2)
    assert "sys.exit(0)" in stacks[0] and "dist.recv" in stacks[1]


@pytest.mark.parametrize(
    ("body", "cells"),
    [
        (
            "dist.all_reduce(torch.ones(3), op=[dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank])",
            ("[sum]", "[max]"),
        ),
        (
            "metrics = {name: x.clone() for name in ['loss', 'accuracy'][:: 1 - 2 * rank]}\n"
            "for name, value in metrics.items():\n    dist.all_reduce(value)",
            ("'loss'", "'accuracy'"),
        ),
    ],
    ids=["arguments", "labels"],
)
def test_the_cells_of_the_divergence_differ_and_keep_their_lines_on_a_phone(tab, run_job, body, cells):
    tab.open(page_of(run_job(body)), 390, 844)
    shown = tab.texts("tbody .diverges")
    assert [cell in text.lower() for cell, text in zip(cells, shown, strict=True)] == [True, True], shown
    is_whole = (
        "return [...document.querySelectorAll('td small')].every((e) => e.scrollWidth <= e.clientWidth)"
    )
    assert tab.browser.execute_script(is_whole)
    assert tab.browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    assert tab.all("#dropped") == []


@pytest.mark.slow
def test_it_says_when_the_start_is_dropped(tab, run_job):
    body = "for _ in range(10_050):\n    dist.all_reduce(x)\nraise SystemExit(3)\n"
    tab.open(page_of(run_job(body, nproc=1)))
    assert tab.texts("#dropped") == [
        "At least 50 earlier calls cannot be shown: only a job's latest calls are kept."
    ]


def test_drift(tab, run_job):
    body = """
        model = DDP(nn.Linear(4, 1, bias=False))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * (1 + (rank == 2)))
        model(torch.randn(4) + rank).backward()
        optimizer.step()
        dist.barrier()
    """
    tab.open(page_of(run_job(body, nproc=3, compare_ranks=True)))
    assert tab.texts("#drift h2") == ["Who holds the same weight, after optimizer step 1"]
    assert sorted(text.rpartition(" value")[0] for text in tab.texts("#drift li")) == [
        "rank 2",
        "ranks 0 and 1",
    ]


def written(history, finding, folder):
    pages.write(write_up(Judged(history, finding), RunFolder(folder), new_page=True), RunFolder(folder))
    return folder / "report.html"


def test_a_slow_rank(tab, tmp_path):
    history, group = histories.new_history(3), histories.group_of(0, 1, 2)
    for step in range(50):
        for rank in range(3):
            histories.call(history, rank, "all_reduce", group, line=1).time = (
                1 + 0.1501 * step + 0.05 * (rank == 2)
            )
    finding = judge(history, Ending("timeout", 60)).finding.with_notes(SlowRanks(slow_ranks.find(history)))
    tab.open(written(history, finding, tmp_path))
    assert tab.texts("#slow li") == ["rank 2 about 50 ms late to all_reduce job.py:1 2.4 s of 7.4 s (33%)"]
    tab.one("#rank-search").send_keys("slow")
    assert tab.texts("#rank-status") == ["Rank 2:"]


def test_the_stacks_of_an_attach(tab, tmp_path):
    stacks = [sampled_jobs.call("all_reduce", 2), sampled_jobs.line(1) + sampled_jobs.LOADER]
    history = sampled_jobs.history_of(stacks, "for batch in loader:\n    dist.all_reduce(batch)\n")
    tab.open(written(history, diagnose_stacks(history), tmp_path))
    assert tab.texts("#chains li") == ["rank 1 blocked train.py:1", "rank 0 all_reduce train.py:2"]
    assert tab.texts(".source mark") == ["▶ 1 for batch in loader:"]


def test_the_lines_of_a_log(tab, tmp_path):
    lines = [
        "Traceback (most recent call last):",
        '  File "train.py", line 3, in <module>',
        "    load()",
        "KeyError: 7",
    ]
    (tmp_path / "job.log").write_text("".join(f"[rank1]: {line}\n" for line in lines))
    assert main(["explain", "--out", str(tmp_path / "out"), str(tmp_path / "job.log")]) == 1
    tab.open(tmp_path / "out/report.html")
    assert tab.texts("#log pre") == ["[rank1]: KeyError: 7"]
    assert tab.texts("#log h3")[0].startswith("job.log:4")
