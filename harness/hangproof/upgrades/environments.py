"""A Python and what is installed in it."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from hangproof.model.errors import UsageError
from hangproof.model.upgrades import UNAVAILABLE, Result
from hangproof.upgrades import subprocesses
from hangproof.upgrades.versions import FRAMEWORKS

_PROBE = str(Path(__file__).with_name("probe.py"))
_IMPORT_SECONDS = 600


class Unavailable(Exception):
    """The releases could not be installed, imported or run, so nothing can be said about them."""

    def __init__(self, cause: str, reason: str) -> None:
        self.result = Result(UNAVAILABLE, cause, reason)


@dataclass(frozen=True)
class Environment:
    python: str
    python_version: str
    prefix: str
    site_packages: list[str]
    installed: dict[str, str]
    locations: dict[str, str]  # the folder that each package is in
    requires: dict[str, list[str]]  # of the packages that were imported
    scripts: dict[str, str]

    def versions(self, varied: Iterable[str] = ()) -> dict[str, str]:
        """The releases that a column or a baseline notes: Python, the frameworks and these packages."""
        names = [name for name in dict.fromkeys([*FRAMEWORKS, *varied]) if name in self.installed]
        python = ".".join(self.python_version.split(".")[:2])
        return {"python": python, **{name: self.installed[name].partition("+")[0] for name in names}}

    def variables(self) -> dict[str, str]:
        """The variables that activating it would set."""
        path = os.pathsep.join([os.path.dirname(self.python), os.environ.get("PATH", os.defpath)])
        return {"PATH": path, "VIRTUAL_ENV": self.prefix}


def find_python(given: str | None) -> str:
    """The Python of a program's name or an environment's folder. Links lead out of a venv, so none is followed."""
    if given is None:
        return sys.executable
    candidates = (os.path.join(given, "bin", "python"), given, os.path.join(".", given))
    found = next(filter(None, map(shutil.which, candidates)), None)
    if found is None:
        raise UsageError(f"no Python at {given}: name its program, or an environment's folder")
    return os.path.abspath(found)


def inspect(python: str, imported: Sequence[str] = ()) -> Environment:
    """Ask a Python what it has, and check that these packages can be imported."""
    try:
        done = subprocesses.run([python, _PROBE, *imported], _IMPORT_SECONDS)
    except OSError as error:
        raise Unavailable("cannot-run", f"{python}: {error.strerror}") from None
    cause = "cannot-import" if imported else "cannot-run"
    if done.status is None:
        raise Unavailable(cause, f"importing took over {_IMPORT_SECONDS} s")
    try:
        return Environment(python, **json.loads(done.out.strip().rpartition("\n")[2]))
    except (ValueError, TypeError):
        last_line = done.err.strip().rpartition("\n")[2].strip()[:500]
        reason = last_line or f"{python} ended with status {done.status}"
        raise Unavailable(cause, reason if imported else f"it is no Python 3.8 or later: {reason}") from None


def existing(python: str) -> Environment:
    """An environment that the user made. It must have a torch that can be imported."""
    environment = inspect(python)
    if "torch" not in environment.installed:
        raise Unavailable("cannot-import", f"{python} has no torch")
    return environment if python == sys.executable else inspect(python, ["torch"])
