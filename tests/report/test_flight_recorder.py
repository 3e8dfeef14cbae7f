"""`explain` on the dumps of real gloo jobs that ran without hangproof."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hangproof.importers.flight_recorder import files, plain_data, workers
from hangproof.importers.flight_recorder.dump import Parser
from hangproof.importers.flight_recorder.shortening import shortened
from hangproof.model.errors import HangproofError
from hangproof.runs.folder import RunFolder
from hangproof.session import pages, stored
from simulated_dumps import Job
from stored_runs import WITHOUT_TORCH
from support import report_in

JOBS = Path(__file__).with_name("dumping_jobs.py")
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    subprocess.run([sys.executable, JOBS, folder], check=True, capture_output=True)
    return folder


@pytest.fixture
def extra(dumps, tmp_path):
    return Path(shutil.copytree(dumps / "extra", tmp_path / "extra"))


def line_of(name):
    return next(n for n, line in enumerate(JOBS.read_text().splitlines(), 1) if line.endswith(f"# {name}"))


def edit(file, **fields):
    file.write_bytes(pickle.dumps({**pickle.loads(file.read_bytes()), **fields}))


@pytest.mark.parametrize(
    ("job", "cause", "certain", "culprit"),
    [
        ("extra", "extra-collective", True, 1),
        ("subgroup", "extra-collective", True, 2),
        ("uneven", "stalled-rank", False, 1),
    ],
)
def test_a_hang_is_traced_to_its_rank_and_line(dumps, job, cause, certain, culprit):
    verdict = stored.explain([dumps / job]).verdict
    assert (verdict.outcome, verdict.cause, verdict.certain) == ("hang", cause, certain)
    assert verdict.culprit_ranks == [culprit]
    assert (verdict.sites[0].file, verdict.sites[0].line) == (str(JOBS), line_of(job))


def test_json_names_the_rank_and_says_why_there_is_no_line(dumps):
    verdict = stored.explain(sorted((dumps / "extra-json").iterdir())).verdict
    assert (verdict.outcome, verdict.culprit_ranks, verdict.sites) == ("hang", [1], [])
    assert "only a pickled dump has them" in verdict.report
    assert stored.explain([dumps / "extra-json", dumps / "extra"]).verdict.sites[0].line == line_of("extra")


def test_the_command_needs_no_torch_and_writes_a_page(extra):
    (extra / "slurm-1234.out").write_text("not a dump")
    (extra / "epoch_12.pkl").write_bytes(pickle.dumps({"loss": 1.0}))
    done = subprocess.run([*WITHOUT_TORCH, "explain", "--out", "out", "."], cwd=extra, capture_output=True)
    assert (done.returncode, report_in(extra / "out")["world_size"]) == (1, 3)
    assert "42: first divergence" in (extra / "out/report.html").read_text()


@pytest.mark.parametrize("form", ["", "-json"])
def test_a_correct_job_is_not_called_broken(dumps, form):
    verdict = stored.explain([dumps / f"correct{form}"]).verdict
    assert (verdict.outcome, verdict.culprit_ranks) == ("inconclusive", [])


def test_nor_where_one_rank_dumped_earlier(dumps):
    verdict = stored.explain([dumps / "before the end/trace_1", *dumps.glob("correct/trace_[02]")]).verdict
    assert verdict.outcome == "inconclusive"
    assert "the record of rank 1 ends before a barrier" in verdict.report


def test_a_ring_that_wrapped_is_named(dumps):
    verdict = stored.explain([dumps / "wrapped"]).verdict
    assert (verdict.culprit_ranks, verdict.sites[0].line) == ([1], line_of("extra"))
    assert verdict.first_divergence["collective"] == 42
    assert "the ring buffer of ranks 0-2 wrapped" in verdict.report


@pytest.mark.parametrize(
    ("spoil", "note"),
    [
        (Path.unlink, "there is no record of rank 2"),
        (lambda file: file.write_bytes(file.read_bytes()[:-99]), "trace_2 is damaged or cut short"),
        (lambda file: file.write_bytes(b""), "trace_2 is damaged or cut short"),
        (lambda file: edit(file, entries=[{}]), "trace_2 is damaged: a field is missing"),
        (lambda file: edit(file, version="3.0"), "trace_2 has a newer format, 3.0"),
        (lambda file: edit(file, version="2.99"), "the dumps have a newer format, 2.99"),
        (lambda file: os.truncate(file, files.MAX_FILE_BYTES + 1), "trace_2 is larger than 32 MiB"),
    ],
)
def test_what_is_wrong_with_one_dump_is_named_and_the_rest_are_judged(extra, spoil, note):
    spoil(extra / "trace_2")
    verdict = stored.explain([extra]).verdict
    assert (verdict.outcome, verdict.culprit_ranks, verdict.sites[0].line) == ("hang", [1], line_of("extra"))
    assert any(note in said for said in verdict.notes)


@pytest.mark.parametrize("protocol", range(6))
def test_a_dump_cannot_run_code(tmp_path, protocol):
    class Attack:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "trace_0").write_bytes(pickle.dumps({"version": "2.10", "entries": [Attack()]}, protocol))
    with pytest.raises(HangproofError, match="more than plain data" if protocol else "damaged"):
        stored.explain([tmp_path / "trace_0"])
    assert not (tmp_path / "ran").exists()


BOMBS = {
    "memo": b"\x80\x02]r\xff\xff\xff\x7f.",  # of two billion entries
    "string": b"\x80\x02X\xff\xff\xff\xff.",
    "key": b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.",  # it overflows the stack when it is hashed
    "hash": b"\x80\x02})q\x00" + b"h\x00\x86q\x00" * 64 + b"Ns.",  # that takes 2 ** 64 steps
    "json": b'{"entries":' + b"[" * 100_000,
}


@pytest.mark.parametrize("bomb", BOMBS.values(), ids=BOMBS)
def test_nor_exhaust_the_machine(tmp_path, bomb):
    (tmp_path / "trace_0").write_bytes(bomb)
    with pytest.raises(HangproofError, match="trace_0 is"):
        stored.explain([tmp_path / "trace_0"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("trace", "end its name with the rank"),
        ("trace_20261225", "ranks go up to 4095"),
        ("b_1", "both dumps of rank 1"),
    ],
)
def test_a_name_that_gives_no_rank_of_its_own_is_refused(extra, name, message):
    shutil.copy(extra / "trace_1", extra / name)
    with pytest.raises(HangproofError, match=message):
        stored.explain([extra / "trace_1", extra / name])


@given(PLAIN, st.integers(2, 5))
@settings(max_examples=60)
def test_plain_data_loads_as_pickle_loads_it(value, protocol):
    assert plain_data.load(pickle.dumps([value, value], protocol)) == [value, value]


def check_with(dumps, content):
    folder = dumps / "fuzzed"
    shutil.copytree(dumps / "uneven", folder, dirs_exist_ok=True)
    (folder / "trace_1").write_bytes(content)
    result = stored.explain([folder], folder)
    pages.write(result, RunFolder(folder))
    verdict = result.verdict
    assert verdict.outcome in ("hang", "desync", "inconclusive")
    assert verdict.world_size >= 2


@given(st.randoms(use_true_random=True))
@settings(max_examples=60)
def test_any_damage_to_the_bytes_gives_a_verdict(dumps, chance):
    data = bytearray((dumps / chance.choice(["uneven/trace_1", "uneven-json/rank1.json"])).read_bytes())
    for _ in range(chance.randint(1, 3)):
        data[chance.randrange(len(data))] = chance.randrange(256)
    check_with(dumps, data)


@given(st.data())
@settings(max_examples=100)
def test_any_value_in_any_field_gives_a_verdict(dumps, data):
    holder = dump = pickle.loads((dumps / "uneven/trace_1").read_bytes())
    if data.draw(st.integers(0, 5)):
        holder = data.draw(st.sampled_from(dump["entries"]))
    holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(PLAIN)
    check_with(dumps, pickle.dumps(dump))


def as_nccl(dumps, folder, programs):
    """Entries in the form that torch gives NCCL's."""
    model = json.loads((dumps / "extra-json/rank0.json").read_text())
    for rank, program in enumerate(programs):
        entries = [
            {
                **model["entries"][0],
                "record_id": n,
                "profiling_name": f"nccl:{name}",
                "collective_seq_id": number,
            }
            | {"retired": done, "state": "completed" if done else "scheduled"}
            for n, (name, number, done) in enumerate(program)
        ]
        config = {"0": {"name": "0", "desc": "default_pg", "ranks": "[0, 1, 2]"}}
        (folder / f"r{rank}.json").write_text(json.dumps({**model, "entries": entries, "pg_config": config}))
    return stored.explain([folder]).verdict


DONE, OPEN = ("all_reduce", 1, True), ("_all_gather_base", 2, False)


@pytest.mark.parametrize(
    ("programs", "expected"),
    [
        ([[DONE, OPEN], [DONE], [DONE, OPEN]], ("hang", "stalled-rank", [1])),
        ([[DONE, OPEN], [DONE, OPEN]], ("hang", "missing-record", [2])),
        ([[DONE, OPEN]] * 3, ("hang", "stalled-collective", [])),
        ([[DONE, ("all_reduce", 2, True)], [DONE], [DONE]], ("inconclusive", "missing-record", [])),
        (
            [[DONE, ("recv 0<-1", 1, False)], [DONE, ("recv 1<-0", 1, False)], [DONE]],
            ("hang", "unmatched-message", [0, 1]),
        ),
        (
            [[DONE, (name, 1, False), ("coalesced", 1, True)] for name in ("send 0->1", "recv 1<-0")]
            + [[DONE]],
            ("inconclusive", "missing-record", []),
        ),
    ],
)
def test_entries_as_nccl_writes_them(dumps, tmp_path, programs, expected):
    verdict = as_nccl(dumps, tmp_path, programs)
    assert (verdict.outcome, verdict.cause, verdict.culprit_ranks) == expected
    assert not verdict.certain


@pytest.fixture
def with_workers(monkeypatch):
    """As for a large job. No child may be left."""
    monkeypatch.setattr(files, "_BYTES_FOR_WORKERS", 0)
    monkeypatch.setattr(workers, "MOST_SECONDS", 0.3)
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("job", ["extra", "extra-json", "uneven", "subgroup", "correct"])
def test_workers_find_the_same(dumps, job, request):
    alone = stored.explain([dumps / job]).verdict
    request.getfixturevalue("with_workers")
    assert stored.explain([dumps / job]).verdict == alone


@pytest.mark.parametrize("bomb", BOMBS.values(), ids=BOMBS)
def test_a_worker_that_meets_a_bomb_harms_nothing(extra, with_workers, bomb):
    (extra / "trace_0").write_bytes(bomb)
    verdict = stored.explain([extra]).verdict
    assert (verdict.outcome, verdict.world_size) == ("hang", 3)
    assert any(note.startswith("trace_0 is") for note in verdict.notes)


def test_nor_does_a_worker_run_code(extra, with_workers):
    class Attack:
        def __reduce__(self):
            return os.mkdir, (str(extra / "ran"),)

    edit(extra / "trace_0", note=Attack())
    assert "trace_0 was refused" in stored.explain([extra]).verdict.report
    assert not (extra / "ran").exists()


def test_workers_end_when_the_files_are_refused(extra, with_workers):
    shutil.copy(extra / "trace_1", extra / "b_1")
    with pytest.raises(HangproofError, match="both dumps of rank 1"):
        stored.explain([extra])


@pytest.mark.parametrize("latest", [1, 7, 60, 299, 300, 400])
@pytest.mark.parametrize("name", ["many_lines/trace_0", "many_lines-json/rank0.json"])
def test_a_shortened_dump_has_the_same_latest_entries(dumps, name, latest):
    data = (dumps / name).read_bytes()
    whole, short = plain_data.load(data), plain_data.load(shortened(data, latest))
    all_entries, entries = whole.pop("entries"), short.pop("entries")
    assert (short, entries[0], entries[-latest:]) == (whole, all_entries[0], all_entries[-latest:])
    assert len(entries) < len(all_entries) or latest >= 299


def test_older_entries_are_read_where_the_divergence_may_be_among_them(dumps, monkeypatch):
    monkeypatch.setattr(files, "FIRST_ENTRIES", 3 * 4)
    assert "were read" not in stored.explain([dumps / "extra"]).verdict.report
    monkeypatch.setattr(files, "FIRST_ENTRIES", 3 * 20)
    verdict = stored.explain([dumps / "extra"]).verdict
    assert (verdict.culprit_ranks, verdict.first_divergence["collective"]) == ([1], 42)
    assert "only the last 20 calls of each rank were read" in verdict.report


@pytest.mark.parametrize("as_json", [False, True])
def test_a_queue_is_read_from_its_start(tmp_path, monkeypatch, as_json):
    Job(faults={2: ("kernel", 18)}, timing=True, as_json=as_json).write(tmp_path)
    monkeypatch.setattr(files, "FIRST_ENTRIES", 8 * 2)
    assert stored.explain([tmp_path]).verdict.culprit_ranks == [2]


def test_an_old_unfinished_call_is_kept(dumps):
    content = json.loads((dumps / "many_lines-json/rank0.json").read_text())
    content["entries"][100]["retired"] = False
    entries = Parser(plain_data.load, 10).parse(json.dumps(content).encode()).entries
    assert [entry.record for entry in entries if entry.is_open] == [100]
