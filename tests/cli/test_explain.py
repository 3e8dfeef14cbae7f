"""A stored run gives the verdict that it gave live, without its source."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hangproof.model.errors import HangproofError
from hangproof.model.verdict import as_json
from hangproof.runs.folder import RunFolder
from hangproof.session import pages, stored
from stored_runs import STORED, WITHOUT_TORCH, copy_of
from support import command, processes_in, report_in, started, wait_until, write_job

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
    assert (
        done.stdout.partition("\n  Full report")[0].strip() == live["report"].partition("\n  Full")[0].strip()
    )


@pytest.mark.parametrize("name", ["format-1", "format-1-early"])
def test_a_run_that_an_earlier_release_stored_opens_without_torch(tmp_path, name):
    """Never write these folders anew. A new format gets a folder of its own."""
    done = subprocess.run([*WITHOUT_TORCH, "explain", "--out", tmp_path, STORED / name], capture_output=True)
    assert done.returncode == 1, done.stderr
    then, now = report_in(STORED / name), report_in(tmp_path)
    for field in ("outcome", "cause", "certain", "culprit_ranks", "sites", "world_size", "faults"):
        assert now[field] == then[field]
    assert "loss.backward()" in (tmp_path / "report.html").read_text()


def test_the_page_is_written_though_nobody_reads_the_output(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    subprocess.run([*WITHOUT_TORCH, "explain", "--out", tmp_path, STORED / "format-1"], stdout=writer)
    os.close(writer)
    assert (tmp_path / "report.html").exists()


def test_a_newer_format_is_named_with_the_verdict_that_it_holds(tmp_path):
    (copy_of("format-1", tmp_path) / "run.json").write_text('{"format": 2}')
    done = command("explain", "format-1", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "run.json has format 2" in done.stderr
    assert "the verdict was hang: rank 1 skipped" in done.stderr


@pytest.mark.parametrize(
    ("pattern", "length", "note"),
    [
        ("node.json", 100, "node.json is damaged"),
        ("run.json", 0, "run.json is damaged"),
        ("ledgers/rank-2-*.records", 1000, "rank 2 could not be judged: the ledger is cut short"),
        ("ledgers/rank-2-*.definitions", 10, ".definitions is damaged"),
        ("ledgers/rank-2-*", None, "there is no record of rank 2"),
    ],
)
def test_damage_is_named_and_the_rest_is_judged(tmp_path, pattern, length, note):
    folder = copy_of("format-1", tmp_path)
    for file in folder.glob(pattern):
        file.unlink() if length is None else os.truncate(file, length)
    verdict = stored.explain([folder]).verdict
    assert (verdict.outcome, verdict.culprit_ranks) == ("hang", [1])
    if pattern == "node.json":  # it has the source lines
        assert "the source of train.py is neither in the record nor on this machine" in verdict.report
    else:
        assert verdict.sites[0].line == 14
    assert note in verdict.report


@pytest.mark.parametrize(
    ("pattern", "replace", "note"),
    [
        ("node.json", os.mkfifo, "node.json: it is not a plain file"),
        ("ledgers/rank-2-*.definitions", os.mkfifo, ".definitions is damaged"),
        (
            "run.json",
            lambda file: (file.touch(), os.truncate(file, 8 << 30)),
            "run.json: it is larger than 256 MiB",
        ),
    ],
)
def test_a_file_that_would_block_or_fill_the_memory_is_not_read(tmp_path, pattern, replace, note):
    (file,) = copy_of("format-1", tmp_path).glob(pattern)
    file.unlink()
    replace(file)
    verdict = stored.explain([tmp_path / "format-1"]).verdict
    assert (verdict.culprit_ranks, note in verdict.report) == ([1], True)


@pytest.mark.parametrize("change", [('"label": ""', '"label": [1]'), ('"kind": "site"', '"kind": "sito"')])
def test_a_ledger_with_values_of_the_wrong_type_is_left_out(tmp_path, change):
    file = next(copy_of("format-1", tmp_path).glob("ledgers/rank-2-*.definitions"))
    file.write_text(file.read_text().replace(*change))
    verdict = stored.explain([tmp_path / "format-1"]).verdict
    assert (verdict.outcome, verdict.culprit_ranks) == ("hang", [1])
    assert "rank 2 could not be judged: the ledger is damaged" in verdict.notes


@given(st.randoms(use_true_random=True))
@settings(max_examples=40)
def test_any_damage_gives_a_verdict_and_a_page_or_a_clear_error(tmp_path_factory, chance):
    folder = copy_of("format-1", tmp_path_factory.mktemp("damaged"))
    file = chance.choice(sorted(path for path in folder.rglob("*") if path.is_file()))
    data = bytearray(file.read_bytes())
    for _ in range(chance.randint(1, 20)):
        data[chance.randrange(len(data))] = chance.choice([chance.randrange(256), *b"0159"])
    file.write_bytes(data)
    with contextlib.suppress(HangproofError):
        result = stored.explain([folder], folder)
        pages.write(result, RunFolder(folder))
        verdict = result.verdict
        assert verdict.outcome != "pass"
        assert (folder / "report.html").exists()


def test_source_that_was_edited_since_is_not_mixed_in(run_job, tmp_path):
    folder = Path(run_job("dist.barrier()\nassert rank == 0\n").run_dir)
    node = json.loads((folder / "node.json").read_text())
    node["sources"] = [entry for entry in node["sources"] if entry["line"] == 10]
    (folder / "node.json").write_text(json.dumps(node))
    (tmp_path / "job.py").write_text("edited = True\n" * 20)
    report = stored.explain([folder]).verdict.report
    assert ("assert rank == 0" in report, "edited" in report) == (True, False)


def test_a_run_that_was_cut_short_by_sigkill(tmp_path):
    body = "dist.barrier()\nif rank:\n    os.read(os.pipe()[0], 1)\ndist.all_reduce(x)\n"
    run = tmp_path / "out/run-0001"
    with started("run", "--out", "out", write_job(tmp_path, body), cwd=tmp_path):
        wait_until(
            lambda: (run / "sources.json").exists() and "all_reduce" in (run / "sources.json").read_text()
        )
    wait_until(lambda: not processes_in(tmp_path))
    (tmp_path / "job.py").unlink()
    done = command("explain", "--out", "again", run.rename(tmp_path / "moved"), cwd=tmp_path)
    assert done.returncode == 2
    assert "hangproof was killed" in done.stdout
    assert ">   12 | dist.all_reduce(x)" in done.stdout
    assert "rank 0 was waiting in all_reduce for rank 1" in done.stdout
    assert "Who waits for whom" in (tmp_path / "again/report.html").read_text()


def test_a_ledger_that_was_copied_in_part_is_no_pass(run_job, tmp_path):
    next(Path(run_job(JOBS["pass"]).run_dir).glob("ledgers/rank-1-*.records")).write_bytes(b"")
    done = command("explain", ".", cwd=tmp_path)
    assert (done.returncode, "the ledger is cut short" in done.stdout) == (2, True)
