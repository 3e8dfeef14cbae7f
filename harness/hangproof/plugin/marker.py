"""The `ranks` and `watched` markers: their arguments, and the cases that they expand to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from hangproof.model import job
from hangproof.model.choices import check_choice
from hangproof.model.errors import UsageError
from hangproof.model.faults import parse_all
from hangproof.model.verdict import check_expect

_MARKERS = frozenset({"ranks", "watched"})
_CASE = "_hangproof_case"
_OPTIONS = (
    "nproc",
    "backend",
    "timeout",
    "stall",
    "init",
    "start",
    "expect",
    "faults",
    "device",
    "compare_ranks",
)
_DEVICES = ("cpu", "cuda")
_WATCHED_OPTIONS = ("backend", "timeout", "stall", "expect", "faults", "gpus", "compare_ranks")


@dataclass(frozen=True)
class Case:
    """One way to run a marked test."""

    nproc: int | None  # None for a watched test
    backend: str | None
    timeout: float | None = None
    stall: float = job.DEFAULT_STALL
    init: bool = True
    start: str | None = None
    expect: str | None = None
    faults: Sequence[str] = ()
    gpus: int = 0
    compare_ranks: bool = False

    @property
    def is_watched(self) -> bool:
        return self.nproc is None

    @property
    def name(self) -> str:
        shared = "-cuda" if self.gpus and self.backend != "nccl" else ""
        return f"{self.backend}{shared}-{self.nproc}ranks"


def _ranks_cases(mark: pytest.Mark) -> list[Case]:
    """Check a `ranks` marker, and multiply its lists out."""
    options: dict[str, Any] = dict(mark.kwargs)
    for name in options:
        check_choice("argument", name, _OPTIONS)
    if len(mark.args) + ("nproc" in options) > 1:
        raise UsageError("it takes one number of ranks; for several, write ranks([2, 4])")
    sizes = _one_or_more("the number of ranks", mark.args[0] if mark.args else options.pop("nproc", 2))
    backends = _one_or_more("backend", options.pop("backend", "gloo"))
    for size in sizes:
        job.check_nproc(size)
    for backend in backends:
        check_choice("backend", backend, job.BACKENDS)
    devices = _one_or_more("device", options.pop("device")) if "device" in options else None
    found = [
        Case(size, backend, gpus=size if backend == "nccl" else int(device == "cuda"), **options)
        for backend in backends
        for device in _devices_for(backend, devices)
        for size in sizes
    ]
    job.check_seconds("stall", found[0].stall)
    _check_options(found[0], min(sizes))
    return found


def parametrize(metafunc: pytest.Metafunc) -> None:
    """Make one test for each case of a `ranks` marker that has lists."""
    mark = mark_of(metafunc.definition)
    try:
        expanded = _ranks_cases(mark) if mark.name == "ranks" else []
    except UsageError:
        return  # that test alone fails, when it is set up
    if len(expanded) > 1:
        metafunc.fixturenames.append(_CASE)  # pytest parametrizes only the names that a test is known to use
        metafunc.parametrize(_CASE, expanded, ids=[case.name for case in expanded])


def is_marked(item: pytest.Item) -> bool:
    return any(mark.name in _MARKERS for mark in item.iter_markers())


def mark_of(item: pytest.Item) -> pytest.Mark:
    """The closest of our markers, so one test in a module marked `ranks` can be `watched`."""
    return next(mark for mark in item.iter_markers() if mark.name in _MARKERS)


def case_of(item: pytest.Item) -> Case:
    """The case that a collected test stands for. Raises `UsageError` if its marker is wrong."""
    chosen = getattr(getattr(item, "callspec", None), "params", {}).get(_CASE)
    mark = mark_of(item)
    if _MARKERS.issubset(own.name for own in item.own_markers):
        raise UsageError("a test is either given its ranks (`ranks`) or starts its own (`watched`), not both")
    if mark.name == "watched":
        return _watched_case(mark)
    expanded = _ranks_cases(mark)
    if chosen is None and len(expanded) > 1:
        raise UsageError(
            "lists need a plain test function or class, not a unittest.TestCase or a pytest.param"
        )
    return chosen or expanded[0]


def _watched_case(mark: pytest.Mark) -> Case:
    if mark.args:
        raise UsageError("it takes no number of ranks, as the test starts its own")
    for name in mark.kwargs:
        check_choice("argument", name, _WATCHED_OPTIONS)
    on_nccl = mark.kwargs.get("backend") == "nccl"
    options: dict[str, Any] = {"backend": None, "gpus": 2 if on_nccl else 0, **mark.kwargs}
    case = Case(None, **options)
    fewest = 1 if on_nccl else 0
    if type(case.gpus) is not int or case.gpus < fewest:
        raise UsageError(f"gpus must be a whole number, {fewest} or more, not {case.gpus!r}")
    if case.backend is not None:
        check_choice("backend", case.backend, job.BACKENDS)
    _check_options(case, None)
    return case


def _check_options(case: Case, fewest_ranks: int | None) -> None:
    job.Limits(case.timeout, case.stall)
    check_expect(case.expect)
    parse_all(case.faults, fewest_ranks)
    if case.start is not None:
        check_choice("start method", case.start, job.START_METHODS)
    job.check_switch("init", case.init)
    job.check_switch("compare_ranks", case.compare_ranks)


def _devices_for(backend: str, asked: list[Any] | None) -> list[str]:
    for device in asked or ():
        check_choice("device", device, _DEVICES)
    if backend != "nccl":
        return asked or ["cpu"]
    if asked and "cuda" not in asked:
        raise UsageError("NCCL cannot run on the CPU; leave device= out, or use gloo")
    return ["cuda"]


def _one_or_more(name: str, value: object) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple | range) else [value]
    if not values:
        raise UsageError(f"{name} is an empty list")
    return values
