"""The modules that the fork servers import for a session's tests: what ranks have found fit, and the ini option."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import pytest

from hangproof.launch import pool
from hangproof.model.errors import ImportFailed, UsageError
from hangproof.model.job import Function, Import
from hangproof.model.ownership import library_of
from hangproof.plugin.import_watch import is_listed
from hangproof.plugin.request import FoundImports
from hangproof.report.escaping import printable

OPTION = "hangproof_preload"
_ALWAYS = ("torch", "pytest", "hangproof")
_found: dict[str, Import] = {}  # it outlasts a session, as the servers do


class PreloadList:
    def __init__(self, config: pytest.Config) -> None:
        """Raises `UsageError` if the option is wrong."""
        entries = [entry for word in config.getini(OPTION) for entry in word.split(",") if entry]
        for entry in entries:
            if not all(part.isidentifier() for part in entry.removeprefix("-").split(".")):
                raise UsageError(
                    f"{OPTION}: {entry!r} is not the name of a module, with or without a minus sign"
                )
            if entry.startswith("-") and entry[1:] in _ALWAYS:
                raise UsageError(
                    f"{OPTION}: every fork server has {entry[1:]}; use start='spawn' on the test"
                )
        self.left_out = [entry[1:] for entry in entries if entry.startswith("-")]
        self._added = [name for name in entries if name[0] != "-" and not is_listed(name, self.left_out)]
        if any(is_listed(name, self.left_out) for name in _found):
            _keep_only([])
        self._unfit: dict[str, str] = {}
        config.add_cleanup(_keep_libraries)
        config.pluginmanager.register(self)

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        """Tell whoever asks why the tests are slow."""
        unfit = {name: why for name, why in self._unfit.items() if name not in _found}
        if unfit and config.getoption("durations", None) is not None:
            terminalreporter.section("imported again in each rank, with all that imports them")
            for name, why in unfit.items():
                terminalreporter.write_line(printable(f"{name}: {why}"))

    def applied_to(self, function: Function) -> Function:
        loaded = [name for name in function.loaded if not is_listed(name, self.left_out)]
        imports = (*map(Import, self._added), *_found.values())
        return dataclasses.replace(function, loaded=(*loaded, "hangproof.plugin.preload"), imports=imports)

    def learn(self, by_rank: list[FoundImports]) -> bool:
        """Add the modules that every rank has found fit, and return whether there were any."""
        for found in by_rank:
            self._unfit.update(found.unfit)
        first, *others = [{each.name: each for each in found.fit} for found in by_rank] or [{}]
        new = {
            name: each._replace(values=each.values.intersection(*(other[name].values for other in others)))
            for name, each in first.items()
            if name not in _found and all(name in other for other in others)
        }
        _found.update(new)
        return bool(new)

    def give_up_on(self, error: ImportFailed) -> None:
        """A server could not do what a rank did. Leave that to the ranks, which will show what else needs it."""
        if not error.modules:
            raise error
        if all(name in self._added for name in error.modules):
            raise UsageError(f"{OPTION}: {error}")
        blamed = [name for name in error.modules if name not in self._added]
        self.left_out += blamed
        self._unfit[blamed[0]] = f"in a fork server, {error}"
        _keep_only([])


def _keep_libraries() -> None:
    """Another session in this process may find the user's files changed."""
    _keep_only(list(itertools.takewhile(_is_a_library, _found.values())))


def _is_a_library(module: Import) -> bool:
    return module.file is None or bool(library_of(module.file))


def _keep_only(imports: list[Import]) -> None:
    _found.clear()
    _found.update({each.name: each for each in imports})
    pool.shut_down(lambda server: server.imports.difference(imports))
