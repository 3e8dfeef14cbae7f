import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hangproof.model.errors import UsageError
from hangproof.model.upgrades import Column, Result
from hangproof.upgrades import baseline
from hangproof.upgrades.matrix import Reference, compare

# As the first release wrote it. Every later one must read it.
STORED = (Path(__file__).parent / "baseline-format-1.json").read_text(encoding="utf-8")
RESULTS = {"train.py": "hang (extra-collective)", "tests/test_été.py::test_sum[a#b//c,]": "pass"}


def results_in(path):
    (entry,) = baseline.load(path).entries
    assert entry.versions["pytorch-lightning"] == "2.10"
    return {name: str(result) for name, result in entry.results.items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_it_loads_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "b").write_bytes(STORED.replace("\n", newline).encode(encoding))
    assert results_in(tmp_path / "b") == RESULTS


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman"])
def test_a_code_page_is_not_guessed(tmp_path, encoding):
    (tmp_path / "b").write_bytes(STORED.encode(encoding))
    with pytest.raises(UsageError, match="at line 11: save it as UTF-8"):
        baseline.load(tmp_path / "b")


def test_a_file_name_that_is_not_utf_8_survives_saving(tmp_path):
    name = os.fsdecode(b"caf\xe9.py")
    baseline.save(tmp_path / "b", [({}, {name: Result("pass")})])
    assert baseline.load(tmp_path / "b").result(name, {}) == Result("pass")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"pass",', '" Passed ",  // since the fix'),
        ('"results": {', '# ask the owner\n"note": 3, "results": {'),
        ('"pass",', '"pass", /* "see #12 */'),
        ('"2.10"', "2.10"),
        ('"format": 1', '"format": "1"'),
        ("pytorch-lightning", "PyTorch_Lightning"),
        ("hang (", "HANG("),
    ],
)
def test_it_loads_after_an_edit_by_hand(tmp_path, old, new):
    assert old in STORED
    text = STORED.replace(old, new)
    (tmp_path / "b").write_text(text.replace('collective)"', 'collective)",'), encoding="utf-8")
    assert results_in(tmp_path / "b") == RESULTS


@pytest.mark.parametrize(
    ("old", "new", "place"),
    [
        ('"pass",', '"pass"', "line 11, column 55: missing comma"),
        ('"2.13.0"', "2.13.0", "line 7, column 22: expecting comma"),
        ('        "train', '<<<<<<< HEAD\n"train', "line 12, column 1: a merge conflict"),
        ('"hang', '"hnag', "environment 1, \"train.py\": unknown result 'hnag': did you mean 'hang'"),
        ('"pass"', "true", "in environment 1, .*test_sum.*: Expected `str`, got `bool`"),
        ('"results"', '"result"', "environment 1: .*missing required field `results`"),
        ('"format": 1', '"format": 2', "it has format 2, and this hangproof reads 1"),
        ('"pass",', '"pass", "train.py": "pass",', '"train.py" is there twice'),
        (STORED, '{"name": "my-package"}', "it is some other file"),
        (STORED, "[" * 100_000, "nested too deeply"),
    ],
    ids=range(10),
)
def test_damage_is_placed_and_never_overwritten(tmp_path, old, new, place):
    path, damaged = tmp_path / "b", STORED.replace(old, new)
    path.write_text(damaged, encoding="utf-8")
    with pytest.raises(UsageError, match=place):
        baseline.save(path, [({"torch": "2"}, {"x": Result("pass")})])
    assert path.read_text(encoding="utf-8") == damaged


@given(st.integers(0, len(STORED)), st.integers(0, 30), st.text('{}[]",:\\#/\n1e(x\0', max_size=6))
def test_any_damage_gives_a_baseline_or_a_clear_error(start, cut, inserted):
    try:
        parsed = baseline.parse(STORED[:start] + inserted + STORED[start + cut :], "b")
    except UsageError as error:
        assert "baseline b" in str(error)
    else:
        assert baseline.parse(baseline.as_text(parsed), "b") == parsed


def test_saving_keeps_what_was_not_run(tmp_path):
    path, versions = tmp_path / "b", {"torch": "2.6.0"}
    baseline.save(
        path, [(versions, {"a": Result("pass"), "b": Result("hang", "rendezvous"), "c": Result("pass")})]
    )
    baseline.save(
        path, [(versions, {"a": Result("fail"), "b": Result("skipped")}), ({}, {"a": Result("unavailable")})]
    )
    assert json.loads(path.read_text())["environments"] == [
        {"versions": versions, "results": {"a": "fail", "b": "hang (rendezvous)", "c": "pass"}}
    ]


@pytest.mark.parametrize(
    ("release", "outcome"),
    [("1.9", "pass"), ("2.0", "pass"), ("2.9", "hang"), ("2.10", "crash"), ("3", "crash")],
)
def test_a_release_is_compared_with_the_nearest_older_one(release, outcome):
    known = baseline.Baseline([])
    for version, result in (("2.10", "crash"), ("2.0", "pass"), ("2.2", "hang")):
        known.add({"python": "3.12", "torch": version}, {"job": Result(result)})
    assert known.result("job", {"python": "3.11", "torch": release}).outcome == outcome


@pytest.mark.parametrize(
    ("before", "now", "status", "improved"),
    [
        ("pass", "hang", 1, False),
        ("pass", "crash", 1, False),
        ("crash", "hang", 1, False),
        (None, "fail", 1, False),
        ("hang", "desync", 0, False),
        ("hang", "pass", 0, True),
        ("hang", "crash", 0, True),
        ("inconclusive", "inconclusive", 0, False),
        ("pass", "inconclusive", 2, False),
        ("pass", "unavailable", 2, False),
        ("pass", "skipped", 2, False),  # as it is the only cell
    ],
)
def test_only_a_regression_exits_with_1(before, now, status, improved):
    reference = Reference("baseline", lambda *_: before and Result(before))
    matrix = compare([Column("", "", results={"job": Result(now)})], [], reference)
    assert (matrix.exit_status, matrix.cells[0].improvement) == (status, improved)
