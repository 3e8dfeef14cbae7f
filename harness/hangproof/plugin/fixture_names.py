"""Spare a rank's session most of its search for the fixtures of plugins.

pytest examines each name that `dir` gives for each plugin: 3,000 names, and a quarter of a short test.
This only saves time, and may go when pytest keeps a list of fixtures.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType

import pytest
from _pytest import fixtures

_FIXTURE: type = type(pytest.fixture(lambda: None))  # a plain function before pytest 8.4
_known: dict[ModuleType, list[str]] = {}


def fill(plugins: Iterable[object]) -> None:
    """Go through pytest's own modules once in a fork server, for all its ranks."""
    _known.update({plugin: _names_in(plugin) for plugin in plugins if type(plugin) is ModuleType})


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Have pytest's `dir` give only the names that can be fixtures."""
    vars(fixtures)["dir"] = _dir
    try:
        yield
    finally:
        del vars(fixtures)["dir"]


def _dir(plugin: object) -> list[str]:
    if type(plugin) is ModuleType and plugin in _known:
        return _known[plugin]
    if _FIXTURE is FunctionType:  # then any object can be marked as a fixture
        return dir(plugin)
    return _names_in(plugin)


def _names_in(plugin: object) -> list[str]:
    """Sorted as by `dir`, which decides the order of autouse fixtures."""
    is_module = type(plugin) is ModuleType
    owners = [plugin] if is_module else (plugin if isinstance(plugin, type) else type(plugin)).__mro__
    if any("__dir__" in vars(owner) for owner in owners if owner is not object):
        return dir(plugin)
    kinds = (_FIXTURE, staticmethod, classmethod)
    return sorted({name for owner in owners for name, value in vars(owner).items() if type(value) in kinds})
