"""Logs as launchers wrap them and as people save them, files that are no logs, and the command."""

import gzip
import io
import json
import os
import pickle
import subprocess
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hangproof import cli
from hangproof.importers.logs import files, scan
from hangproof.model.errors import UsageError
from hangproof.session import stored
from logs.messages import (
    CLOSED,
    STEPS,
    answer,
    explain,
    py_spy,
    timeout,
    timeouts,
    torchrun,
    traceback,
    waited,
)
from stored_runs import WITHOUT_TORCH

HANG = [*STEPS, *timeouts([0, 1, 3]), *torchrun([-6, -15, -15, -15])]
CRASH = [*STEPS, *traceback("KeyError: 'é'"), *torchrun([-15, 1, -15])]
ANSWERS = [(HANG, ("hang", "stalled-rank", [2], None)), (CRASH, ("crash", "exception", [1], 20))]
WRAPPED = {
    "srun": lambda line: f" 0: {line}",
    "pdsh": lambda line: f"10.0.0.7: {line}",
    "kubectl": lambda line: f"[pod/job-worker-0/pytorch] 2025-01-14T17:26:48.347745889Z {line}",
    "containerd": lambda line: f"2025-01-14T17:26:48.3+01:00 stderr F {line}",
    "compose": lambda line: f"\x1b[36mtrainer-1  |\x1b[0m {line}",
    "docker's JSON": lambda line: json.dumps({"log": f"{line}\n", "stream": "stderr"}),
    "Ray": lambda line: f"\x1b[36m(Trainer pid=512, ip=10.0.0.7)\x1b[0m {line}",
    "a name": lambda line: f"bench.n1 [stderr] {line}",
    "colours": lambda line: f"\x1b[1;31m{line}\x1b[0m\x1b[K",
    "a progress bar": lambda line: f"\r 10%|█ | 1/10\r 20%|██ | 2/10\r{line}",
    "zeros": lambda line: line + "\0" * 50 * ("Root" in line),
    "an indent": lambda line: f"    {line}",
    "a quotation": lambda line: f"> {line}",
}


@pytest.mark.parametrize("wrap", WRAPPED.values(), ids=WRAPPED)
def test_what_is_put_around_each_line_changes_nothing(tmp_path, wrap):
    for lines, expected in ANSWERS:
        assert answer(explain(tmp_path, map(wrap, lines))) == expected


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("latin-1", "\n"), ("utf-8", "\r")],
)
def test_nor_does_the_way_that_it_was_saved(tmp_path, encoding, newline):
    for lines, expected in ANSWERS:
        (tmp_path / "job.txt").write_bytes(newline.join(lines).encode(encoding))
        assert answer(stored.explain([tmp_path / "job.txt"]).verdict) == expected


def test_messages_that_are_spliced_or_cut_into(tmp_path):
    zero, one, three = (timeout(rank)[0] for rank in (0, 1, 3))
    lines = [*STEPS, f"50%|██ | 5/10{zero}{one[:170]}{three}", one[170:], *HANG[8:]]
    assert explain(tmp_path, lines).culprit_ranks == [2]
    old = [timeout(rank, "1.13", op="BROADCAST" if rank == 1 else "ALLREDUCE")[0] for rank in range(3)]
    assert explain(tmp_path, ["".join(line.partition("] ")[2] for line in old)]).culprit_ranks == [1]


@pytest.mark.parametrize("width", [80, 120, 200])
def test_lines_that_a_terminal_has_wrapped_blame_no_innocent_rank(tmp_path, width):
    lines = [*STEPS, *timeouts(range(4)), *HANG[8:]]
    wrapped = [line[start : start + width] for line in lines for start in range(0, len(line), width)]
    assert answer(explain(tmp_path, wrapped)) == ("hang", "stalled-collective", [], None)


@pytest.fixture
def small_budgets(monkeypatch):
    for name in ("_START", "_LAST", "_END", "_EACH_BUDGET", "_TOTAL_BUDGET"):
        monkeypatch.setattr(scan, name, getattr(scan, name) >> 7)
    monkeypatch.setattr(files, "_CHUNK", 1 << 12)


@pytest.mark.parametrize(
    "filler", [["step 3 loss 0.5"] * 20_000, ["x" * 300_000], ["\r 5%|█ | 1/20" * 30_000]]
)
def test_a_failure_deep_in_a_long_log_keeps_its_line_number(tmp_path, small_budgets, filler):
    verdict = explain(tmp_path, [*filler, *HANG, *filler])
    assert verdict.culprit_ranks == [2]
    assert f"job.log:{len(filler) + 3} " in verdict.report


def test_a_flood_of_one_kind_hides_no_other_and_is_named(tmp_path, small_budgets):
    flood = [*traceback("OSError: retrying"), *STEPS] * 200
    verdict = explain(tmp_path, [*flood, *timeouts([0, 1]), *timeout(2, size=7), *flood])
    assert verdict.culprit_ranks == [2]
    assert "too many errors to read them all" in verdict.report


def zipped():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("data.pkl", "weights")
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("epoch_3.pt", zipped(), "it is not text"),
        ("model.safetensors", (120).to_bytes(8, "little") + b'{"w":{}}', "it is not text"),
        ("job.log.gz", gzip.compress(b"step 1"), "it is compressed"),
        ("train.py", b"import torch", "its name ends in .py"),
        ("config.json", b'{"lr": 0.1}', "it is JSON with neither"),
        ("job.log", b"", "it is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_log_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name} is not a log.*: {message}"):
        stored.explain([tmp_path / name])


def test_so_is_one_over_the_limit(tmp_path):
    (tmp_path / "job.log").write_text("step 1")
    os.truncate(tmp_path / "job.log", files.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="over the limit of 4 GiB"):
        stored.explain([tmp_path / "job.log"])


def test_and_a_dump_beside_a_log(tmp_path):
    explain(tmp_path, HANG)
    (tmp_path / "trace_0").write_bytes(pickle.dumps({"version": "2.10", "entries": [], "pg_config": {}}))
    with pytest.raises(UsageError, match=r"trace_0 is a Flight Recorder dump and .*job\.log is not"):
        stored.explain([tmp_path / "job.log", tmp_path / "trace_0"])


def test_a_folder_that_torchrun_has_filled(tmp_path):
    attempts = [
        [traceback("OSError: 5"), waited(error=CLOSED)],
        [waited(error=CLOSED), traceback("KeyError: 3")],
    ]
    logs = {
        f"run/attempt_{n}/{rank}/stderr": each[rank] for n, each in enumerate(attempts) for rank in (0, 1)
    }
    explain(tmp_path, **logs)
    (tmp_path / "core.log").write_bytes(bytes(100))
    verdict = stored.explain([tmp_path]).verdict
    assert answer(verdict) == ("crash", "exception", [1], 20)
    assert "core.log is not a log" in verdict.report


def test_source_on_this_machine_is_shown_only_if_it_is_what_the_log_quotes(tmp_path):
    lines = [line.replace("/job", str(tmp_path)) for line in traceback("KeyError: 3", 1, line=2)]
    (tmp_path / "train.py").write_text("above = 1\n    x = load(step)\n" + "\n" * 87 + "main()\n")
    assert "above = 1" in explain(tmp_path, lines).report
    (tmp_path / "train.py").write_text("above = 1\nedited = 2\n")
    report = explain(tmp_path, lines).report
    assert ("x = load(step)" in report, "above" in report, "edited" in report) == (True, False, False)


def test_standard_input_needs_no_torch_and_gets_a_page(tmp_path):
    command = [*WITHOUT_TORCH, "explain", "--out", tmp_path, "-"]
    done = subprocess.run(command, input="\n".join(HANG), capture_output=True, text=True)
    assert (done.returncode, "standard input:3 (ranks 0, 1 and 3)" in done.stdout) == (1, True)
    assert json.loads((tmp_path / "report.json").read_text())["culprit_ranks"] == [2]
    assert "WorkNCCL(SeqNum=41" in (tmp_path / "report.html").read_text()


def test_the_log_s_text_stays_text(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    explain(tmp_path, traceback("KeyError: <b>bold</b> \x07\x1bc\u2028::warning::no ##[error]", 1))
    assert cli.main(["explain", "--out", str(tmp_path / "out"), str(tmp_path / "job.log")]) == 1
    printed, page = "".join(capsys.readouterr()), (tmp_path / "out/report.html").read_text()
    assert not any(text in printed for text in ("\x07", "\x1b", "\u2028", "\n::warning", "##["))
    assert ("<b>bold" in page, "&lt;b&gt;bold" in page) == (False, True)


PIECES = [
    *HANG,
    *CRASH,
    *waited(2),
    *timeout(5, "2.16", group=3, group_rank=1),
    *py_spy(7, "f (a.py:1)"),
    "[",
    "]",
]


@given(
    st.lists(
        st.tuples(st.sampled_from(PIECES), st.integers(0, 999), st.sampled_from("\n\n\n\r ")), min_size=1
    )
)
@settings(max_examples=60, deadline=None)
def test_any_jumble_gets_a_verdict_that_is_no_pass(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "jumble.log"
    path.write_text("".join(text[:length] + end for text, length, end in pieces), encoding="utf-8")
    verdict = stored.explain([path], path.parent).verdict
    assert verdict.outcome != "pass"
    assert all(0 <= rank < verdict.world_size for rank in verdict.culprit_ranks)


REAL = {
    "gloo-other-call": ("hang", "different-collectives", [1], 35),
    "gloo-detail": ("desync", "different-collectives", [1], 35),
    "gloo-segfault": ("crash", "killed", [1], 33),
    "gloo-late-to-start": ("hang", "rendezvous", [2], 10),
    "nccl-2.14-desync-report": ("hang", "stalled-rank", [2], 43),
    "nccl-2.16-late-in-a-group": ("hang", "stalled-rank", [3], 46),
}


@pytest.mark.parametrize("name", REAL)
def test_logs_that_torch_wrote(name):
    """On gloo, and on the stand-in. Their paths are changed, and C++ frames are left out. Labels: model-labelled."""
    assert answer(stored.explain([Path(__file__).parent / f"real/{name}.log"]).verdict) == REAL[name]


@pytest.mark.parametrize("name", ["gloo-other-call", "gloo-late-to-start", "nccl-2.16-late-in-a-group"])
def test_cutting_one_of_them_never_blames_another_rank(tmp_path, name):
    lines = (Path(__file__).parent / f"real/{name}.log").read_text(encoding="utf-8").splitlines()
    for cut in range(1, len(lines), 4):
        for part in (lines[:cut], lines[cut:]):
            assert explain(tmp_path, part).culprit_ranks in ([], REAL[name][2]), cut
