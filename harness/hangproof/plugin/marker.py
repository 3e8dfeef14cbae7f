"""The `ranks` marker: its arguments, and the cases that it expands to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pytest

from hangproof.model import job
from hangproof.model.errors import UsageError

_CASE = "_hangproof_case"
_OPTIONS = ("nproc", "backend", "timeout", "stall", "init", "start", "expect")


@dataclass(frozen=True)
class Case:
    nproc: int
    backend: str
    timeout: float | None = None
    stall: float = job.DEFAULT_STALL
    init: bool = True
    start: str | None = None
    expect: str | None = None


def cases(mark: pytest.Mark) -> list[Case]:
    options: dict[str, Any] = dict(mark.kwargs)
    for name in options:
        job.check_choice("argument", name, _OPTIONS)
    if len(mark.args) + ("nproc" in options) > 1:
        raise UsageError("it takes one number of ranks; for several, write ranks([2, 4])")
    sizes = _one_or_more("the number of ranks", mark.args[0] if mark.args else options.pop("nproc", 2))
    backends = _one_or_more("backend", options.pop("backend", "gloo"))
    for size in sizes:
        job.check_nproc(size)
    for backend in backends:
        job.check_choice("backend", backend, job.BACKENDS)
    found = [Case(size, backend, **options) for backend in backends for size in sizes]
    job.Limits(found[0].timeout, found[0].stall)
    job.check_expect(found[0].expect)
    if found[0].start is not None:
        job.check_choice("start method", found[0].start, job.START_METHODS)
    if not isinstance(found[0].init, bool):
        raise UsageError(f"init must be True or False, not {found[0].init!r}")
    return found


def parametrize(metafunc: pytest.Metafunc) -> None:
    mark = metafunc.definition.get_closest_marker("ranks")
    assert mark is not None
    try:
        expanded = cases(mark)
    except UsageError:
        return  # that test alone fails, when it is set up
    if len(expanded) > 1:
        metafunc.fixturenames.append(_CASE)
        ids = [f"{case.backend}-{case.nproc}ranks" for case in expanded]
        metafunc.parametrize(_CASE, expanded, ids=ids)


def case_of(item: pytest.Item) -> Case:
    chosen = getattr(getattr(item, "callspec", None), "params", {}).get(_CASE)
    mark = item.get_closest_marker("ranks")
    assert mark is not None
    expanded = cases(mark)
    if chosen is None and len(expanded) > 1:
        raise UsageError(
            "lists need a plain test function or class, not a unittest.TestCase or a pytest.param"
        )
    return chosen or expanded[0]


def _one_or_more(name: str, value: object) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple | range) else [value]
    if not values:
        raise UsageError(f"{name} is an empty list")
    return values
