"""What needs no browser: folding, the bound on the size, and when a page is written."""

import itertools
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import histories
from hangproof.judge.attempts import judge
from hangproof.model.ending import Ending
from hangproof.model.frames import Frame
from hangproof.model.history import CallSite, State, ThreadStack
from hangproof.report.page import folding
from hangproof.runs.folder import RunFolder
from hangproof.session import pages
from hangproof.session.result import write_up

HANG = "dist.broadcast(x, src=rank)\n"
REPEATS = st.lists(st.tuples(st.text("abc", min_size=1, max_size=4), st.integers(1, 5)), max_size=8).map(
    lambda parts: "".join(text * times for text, times in parts)
)


@given(REPEATS)
def test_folding_loses_nothing(kinds):
    blocks = folding.fold(kinds)
    unfolded = ""
    for cycle, together in itertools.groupby(blocks, key=lambda block: block.cycle):
        once = "".join("".join(kinds[at] * n for at, n in block.runs) * block.times for block in together)
        unfolded += once * (cycle.times if cycle else 1)
    assert unfolded == kinds
    assert [at for block in blocks for at in block.span] == list(range(len(kinds)))


@given(REPEATS, REPEATS)
def test_shortening_keeps_what_is_marked(before, after):
    kinds = f"{before}!{after}"
    blocks = folding.shorten(folding.fold(kinds), lambda run: kinds[run.start] == "!", most=20)
    runs = [run for block in blocks for run in block.runs]
    assert (len(before), 1) in runs
    assert len(runs) <= 20
    assert [at for block in blocks for at in block.span] == list(range(len(kinds)))


def test_steps_are_folded_in_each_epoch():
    blocks = folding.fold("xy" + ("abbc" * 50 + "v") * 3)
    assert [(len(block.runs), block.times) for block in blocks] == [(1, 1)] * 2 + [(3, 50), (1, 1)]
    assert [block.cycle for block in blocks] == [None, None, (2, 3), (2, 3)]


def written(history, folder):
    result = write_up(judge(history, Ending("stall", 60)), RunFolder(folder), new_page=True)
    pages.write(result, RunFolder(folder))
    return (folder / "report.html").read_text()


def test_the_rows_of_a_mesh_share_a_timeline_row(tmp_path):
    history, everyone = histories.new_history(64), histories.group_of(*range(64))
    for rank in range(64):
        row = histories.group_of(*range(rank // 8 * 8, rank // 8 * 8 + 8), name=str(1 + rank // 8))
        for _ in range(5):
            histories.call(history, rank, "all_gather", row, line=1, state=State.DONE)
            histories.call(history, rank, "all_reduce", everyone, line=2, state=State.DONE)
        if rank != 9:
            histories.block(history, histories.call(history, rank, "barrier", everyone, line=3))
    page = written(history, tmp_path)
    assert (page.count('scope="row"'), page.count(">5 times<")) == (2, 1)


def test_the_size_is_bounded_where_no_two_ranks_agree(tmp_path):
    chance, history, group = random.Random(0), histories.new_history(1024), histories.group_of(*range(1024))
    stacks = [
        tuple(Frame(f"/{'<&' * 100}/{n}.py", depth, "&" * 100) for depth in range(1, 40)) for n in range(1024)
    ]
    sites = [CallSite(stack, "&" * 1000) for stack in stacks]
    for rank, log in history.ranks.items():
        for _ in range(100 if rank < 16 else 1):
            histories.call(history, rank, "all_reduce", group, state=State.DONE).site = chance.choice(sites)
        log.stacks = [ThreadStack(stacks[rank]), ThreadStack(stacks[-rank], "thread")]
        for stream in ("stdout", "stderr"):
            RunFolder(tmp_path).output(rank, stream).write_bytes(b"&\x01" * 2000 + b"%d" % rank)
    page = written(history, tmp_path)
    assert len(page.encode()) < 5_000_000
    assert "other paths" in page


def test_a_pass_has_a_page_only_on_request(run_job, tmp_path, monkeypatch):
    assert "Full report: out/run-0001/report.html" in run_job(HANG, out="out").report
    assert (tmp_path / "out/report.html").read_bytes() == (tmp_path / "out/run-0001/report.html").read_bytes()
    assert "Full report" not in run_job("dist.barrier()\n", out="out").report
    assert sorted(tmp_path.glob("out/**/report.html")) == [tmp_path / "out/run-0001/report.html"]
    monkeypatch.setenv("HANGPROOF_HTML", "1")
    assert "<title>PASS: 2 ranks" in (Path(run_job("dist.barrier()\n").run_dir) / "report.html").read_text()


@pytest.mark.parametrize("body", [HANG, "dist.barrier()\n"])
def test_another_tools_page_is_left_alone(run_job, tmp_path, body):
    (tmp_path / "report.html").write_text("<html>pytest-html</html>")
    run_job(body, out=".")
    assert (tmp_path / "report.html").read_text() == "<html>pytest-html</html>"
