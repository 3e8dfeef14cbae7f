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
from hangproof.upgrades import children
from hangproof.upgrades.results import FRAMEWORKS, UNAVAILABLE, Result

_PROBE = str(Path(__file__).with_name("probe.py"))
_IMPORT_SECONDS = 600


class Unavailable(Exception):
    """Nothing can be said about these releases."""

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
        names = [name for name in dict.fromkeys([*FRAMEWORKS, *varied]) if name in self.installed]
        python = ".".join(self.python_version.split(".")[:2])
        return {"python": python, **{name: self.installed[name].partition("+")[0] for name in names}}

    def variables(self) -> dict[str, str]:
        """As if it had been activated."""
        path = os.pathsep.join([os.path.dirname(self.python), os.environ.get("PATH", os.defpath)])
        return {"PATH": path, "VIRTUAL_ENV": self.prefix}


def find_python(given: str | None) -> str:
    """A program, or an environment's folder. Links are not followed, as they lead out of a venv."""
    if given is None:
        return sys.executable
    candidates = (os.path.join(given, "bin", "python"), given, os.path.join(".", given))
    found = next(filter(None, map(shutil.which, candidates)), None)
    if found is None:
        raise UsageError(f"no Python at {given}: name its program, or an environment's folder")
    return os.path.abspath(found)


def inspect(python: str, imported: Sequence[str] = ()) -> Environment:
    try:
        done = children.run([python, _PROBE, *imported], _IMPORT_SECONDS)
    except OSError as error:
        raise Unavailable("cannot-run", f"{python}: {error.strerror}") from None
    cause = "cannot-import" if imported else "cannot-run"
    if done.status is None:
        raise Unavailable(cause, f"importing took over {_IMPORT_SECONDS} s")
    try:
        return Environment(python, **json.loads(done.out.strip().rpartition("\n")[2]))
    except (ValueError, TypeError):
        reason = children.last_line(done.err) or f"{python} ended with status {done.status}"
        raise Unavailable(cause, reason if imported else f"it is no Python 3.8 or later: {reason}") from None


def existing(python: str) -> Environment:
    environment = inspect(python)
    if "torch" not in environment.installed:
        raise Unavailable("cannot-import", f"{python} has no torch")
    return environment if python == sys.executable else inspect(python, ["torch"])
