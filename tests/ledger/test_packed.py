"""A stored run whose calls stay packed has the history, and gets the verdict, of one that is read record by record."""

import dataclasses
from collections import deque
from collections.abc import Mapping

import pytest

from generated_runs import write_run
from hangproof.judge.blame import alignment
from hangproof.ledger import stretches
from hangproof.model import history as history_module
from hangproof.model.ending import Ending
from hangproof.model.history import Call, History, RankLog
from hangproof.model.packed_history import PackedCalls, PackedHistory
from hangproof.runs import loading, trimming
from hangproof.runs.attempt import Attempt
from hangproof.session.result import judge_run, write_up

SEEDS = range(100)


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    monkeypatch.setattr(stretches, "SHORTEST", 6)


@pytest.fixture(params=["whole", "trimmed"])
def kept_calls(request, monkeypatch):
    if request.param == "trimmed":
        for module in (history_module, trimming, alignment):
            monkeypatch.setattr(module, "KEPT_CALLS", 10)
        monkeypatch.setattr(PackedCalls, "maxlen", 20)


def contents(value, calls):
    """As plain lists, in order. A call is spelt out once, and must be the same object wherever it is met again."""
    if isinstance(value, Call):
        if (key := (value.rank, value.number)) in calls:
            assert calls[key] is value
            return key
        calls[key] = value
        partner = value.partner and (value.partner.rank, value.partner.number)
        return [partner, *(getattr(value, name) for name in Call.__slots__ if name != "partner")]
    if isinstance(value, History | RankLog):
        fields = dataclasses.fields(History if isinstance(value, History) else RankLog)
        return {
            f.name: contents(getattr(value, f.name), calls)
            for f in fields
            if f.name not in ("sources", "path")
        }
    if isinstance(value, Mapping):
        return [(key, contents(each, calls)) for key, each in value.items()]
    if isinstance(value, list | tuple | deque | PackedCalls):
        return [contents(each, calls) for each in value]
    return value


def read(folder):
    """The verdict comes first, so that the judge meets calls that nobody has unpacked."""
    run = loading.load([folder])
    judged = judge_run(run.ledgers, run.attempts, Ending("unknown"), None, ())
    return write_up(judged, folder, new_page=False).verdict, contents(run.attempts[0].history, {})


@pytest.mark.usefixtures("kept_calls")
def test_packing_changes_nothing(tmp_path, monkeypatch):
    for seed in SEEDS:
        folder = write_run(tmp_path, seed)
        packed = read(folder)
        with monkeypatch.context() as patch:
            patch.setattr(Attempt, "read_once", Attempt.read)
            assert packed == read(folder), f"seed {seed}"


def test_most_generated_runs_stay_packed_as_they_are_read(tmp_path, monkeypatch):
    """Or the test above would compare the plain way with itself."""
    unpacked, unpack = [], stretches.Packed.unpack
    monkeypatch.setattr(stretches.Packed, "unpack", lambda *args: unpacked.append(1) or unpack(*args))
    histories = [loading.load([write_run(tmp_path, seed)]).attempts[0].history for seed in range(20)]
    packed = [history for history in histories if isinstance(history, PackedHistory)]
    at_first = len(unpacked)
    calls = [call for history in packed for log in history.ranks.values() for call in log.calls]
    assert len(packed) > len(histories) / 2
    assert len(unpacked) - at_first > len(calls) / 2
