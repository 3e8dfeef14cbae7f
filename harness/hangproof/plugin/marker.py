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
from hangproof.plugin import JOB_MARKERS

_CASE = "_hangproof_case"
_OPTIONS = ("nproc", "backend", "timeout", "stall", "init", "start", "expect", "faults", "device")
_DEVICES = ("cpu", "cuda")
_WATCHED_OPTIONS = ("backend", "timeout", "stall", "expect", "faults", "gpus")


@dataclass(frozen=True)
class Case:
    nproc: int  # 0 for a watched test
    backend: str | None
    timeout: float | None = None
    stall: float = job.DEFAULT_STALL
    init: bool = True
    start: str | None = None
    expect: str | None = None
    faults: Sequence[str] = ()
    gpus: int = 0

    @property
    def name(self) -> str:
        shared = "-cuda" if self.gpus and self.backend != "nccl" else ""
        return f"{self.backend}{shared}-{self.nproc}ranks"


def cases(mark: pytest.Mark) -> list[Case]:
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
    job.Limits(found[0].timeout, found[0].stall)
    job.check_seconds("stall", found[0].stall)
    job.check_expect(found[0].expect)
    parse_all(found[0].faults, min(sizes))
    if found[0].start is not None:
        check_choice("start method", found[0].start, job.START_METHODS)
    if not isinstance(found[0].init, bool):
        raise UsageError(f"init must be True or False, not {found[0].init!r}")
    return found


def parametrize(metafunc: pytest.Metafunc) -> None:
    mark = mark_of(metafunc.definition)
    try:
        expanded = cases(mark) if mark.name == "ranks" else []
    except UsageError:
        return  # that test alone fails, when it is set up
    if len(expanded) > 1:
        metafunc.fixturenames.append(_CASE)
        metafunc.parametrize(_CASE, expanded, ids=[case.name for case in expanded])


def mark_of(item: pytest.Item) -> pytest.Mark:
    """The closest decides, so one test in a module marked `ranks` can be `watched`."""
    return next(mark for mark in item.iter_markers() if mark.name in JOB_MARKERS)


def case_of(item: pytest.Item) -> Case:
    chosen = getattr(getattr(item, "callspec", None), "params", {}).get(_CASE)
    mark = mark_of(item)
    if JOB_MARKERS.issubset(own.name for own in item.own_markers):
        raise UsageError("a test is either given its ranks (`ranks`) or starts its own (`watched`), not both")
    if mark.name == "watched":
        return _watched_case(mark)
    expanded = cases(mark)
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
    case = Case(0, **options)
    if type(case.gpus) is not int or case.gpus < on_nccl:
        raise UsageError(f"gpus must be a whole number, {int(on_nccl)} or more, not {case.gpus!r}")
    job.Job(job.Command(()), None, case.backend, limits=job.Limits(case.timeout, case.stall))
    job.check_expect(case.expect)
    parse_all(case.faults)
    return case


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
