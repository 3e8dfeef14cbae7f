"""The page for many ranks, in real Chromium: the search, sets that open, and who waits for whom."""

import random
from pathlib import Path

import pytest

from hangproof.cli import main
from stored_runs import copy_of, widen


def widened(tmp_path, size, culprits):
    folder = copy_of("format-1", tmp_path)
    widen(folder, size, like=lambda rank: int(rank in culprits))
    for rank in range(size):
        (folder / f"rank-{rank}.stdout.log").write_text("filler\n" * 60 + f"the end of rank {rank}\n")
    assert main(["explain", "--out", str(folder / "page"), str(folder)]) == 1
    return folder / "page/report.html"


def search(tab, text):
    tab.one("#rank-search").clear()
    tab.one("#rank-search").send_keys(text)


def listed(tab):
    return list(map(int, tab.texts("#rank-numbers button")))


def edges(tab):
    return {edge.get_attribute("data-edge") for edge in tab.all(".edge")}


def test_scattered_culprits_can_be_listed_and_each_looked_up(tab, tmp_path):
    culprits = sorted(random.Random(0).sample(range(1024), 70))
    tab.open(widened(tmp_path, 1024, culprits))
    tab.one("tbody .waits").click()
    for place in ("h1", ".why", "tr.blamed", "#detail", "#stacks", "#waits"):
        tab.one(f"{place} .set").click()
        assert listed(tab) in (culprits, sorted(set(range(1024)) - set(culprits))), place
        assert tab.is_on_first_screen("#rank-search")
    cut_short = """const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), found = [];
        while (walker.nextNode()) {
            const { data, parentElement } = walker.currentNode;
            if (/and [\\d,]+ more/.test(data) && !parentElement.closest(".set, summary, svg, h3")) found.push(data);
        }
        return found"""
    assert tab.browser.execute_script(cut_short) == []

    search(tab, "culprit")
    assert listed(tab) == culprits
    tab.all("#rank-numbers button")[-1].click()
    assert tab.texts("#rank-status") == [f"Rank {culprits[-1]}:"]
    (entry,) = tab.texts("#rank-entries > details[open]")
    assert "culprit" in entry and "waiting in" in entry
    assert tab.all("tr.found") == tab.all("tr.blamed")
    tab.one("#rank-numbers button").click()
    assert tab.texts("#output details[open] > pre")[-1].endswith(f"the end of rank {culprits[-1]}")
    search(tab, "1024")
    assert tab.texts("#rank-status") == ["No rank matches."]


def test_even_and_odd_ranks_are_told_apart(tab, tmp_path):
    tab.open(widened(tmp_path, 16, range(1, 16, 2)))
    assert tab.texts("#waits .name") == ["ranks 0, 2, … 14", "ranks 1, 3, … 15"]
    tab.one("tr.blamed .set").click()
    assert listed(tab) == list(range(1, 16, 2))


def test_a_ring_has_a_box_for_each_rank(tab, run_job):
    verdict = run_job("dist.send(x, (rank + 1) % 4)\ndist.recv(x, (rank - 1) % 4)\n", nproc=4)
    tab.open(Path(verdict.run_dir) / "report.html")
    assert tab.texts("#waits .name") == [f"rank {rank}" for rank in range(4)]
    assert edges(tab) == {"0>1", "1>2", "2>3", "3>0"}


@pytest.mark.parametrize("size", [4, pytest.param(10, marks=pytest.mark.exhaustive)])
def test_a_chain_behind_a_sleeping_rank(tab, run_job, size):
    body = """
        dist.barrier()
        dist.recv(x, rank - 1) if rank else time.sleep(600)
        dist.send(x, rank + 1)
    """
    verdict = run_job(body, nproc=size, stall=1)
    behind = "ranks 2 and 3" if size == 4 else "ranks 2-9"
    assert verdict.summary.endswith(
        f"while rank 1 waited in recv from rank 0, with {behind} waiting behind it"
    )
    tab.open(Path(verdict.run_dir) / "report.html")
    boxes = min(size, 6)
    assert edges(tab) == {f"{box}>{box - 1}" for box in range(1, boxes)}
    assert tab.texts("#waits .name")[-1] == ("rank 3" if size == 4 else "ranks 5-9")
