"""How a pytest that a command starts, however deep, tells the matrix about each of its tests."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

from hangproof.model.upgrades import Result

VARIABLE = "HANGPROOF_RESULTS"
_FILE = "results.jsonl"


class Collected(NamedTuple):
    results: dict[str, Result]
    prefixes: set[str]  # of the environments that pytest ran in


def variables(folder: Path) -> dict[str, str]:
    """The variables that make any pytest load `plugin/matrix.py`, and write to this folder."""
    plugins = ",".join(filter(None, [os.environ.get("PYTEST_PLUGINS"), "hangproof.plugin.matrix"]))
    return {VARIABLE: str(folder / _FILE), "PYTEST_PLUGINS": plugins}


def append(file: str, name: str = "", result: Result | None = None) -> None:
    """Write a result at once, as pytest may be killed in its next test. With none, note that pytest has run."""
    with open(file, "a") as lines:
        lines.write(json.dumps([name, sys.prefix, result and dataclasses.asdict(result)]) + "\n")


def read(folder: Path) -> Collected:
    collected = Collected({}, set())
    with contextlib.suppress(FileNotFoundError):
        for line in (folder / _FILE).read_text().split("\n")[:-1]:
            name, prefix, result = json.loads(line)
            note(collected.results, name, result and Result(**result))
            collected.prefixes.add(prefix)
    return collected


def note(results: dict[str, Result], name: str, result: Result | None) -> None:
    """Add the result of one phase of a test. Of several, the first failure counts."""
    if result and not (name in results and results[name].failed):
        results[name] = result
