"""The text of `hangproof repros`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from hangproof.model.upgrades import Reproduction
from hangproof.model.verdict import Verdict
from hangproof.model.wording import count_of, name_ranks

_COLUMNS = {"scenario": 32, "bug": 6, "cause": 22, "culprit": 13, "line": 5, "fix": 0}  # with their widths


def header() -> str:
    return _aligned(*_COLUMNS)


def row(result: Reproduction) -> str:
    if result.skipped:
        return f"{result.name:{_COLUMNS['scenario']}} skipped: {result.skipped}"
    bug, fix = result.verdicts
    cause = bug.cause or "-"
    culprit = name_ranks(bug.culprit_ranks) if bug.culprit_ranks else "-"
    line = bug.sites[0].line if bug.sites else "-"
    return _aligned(result.name, bug.outcome, cause, culprit, line, fix.outcome)


def transcript(nproc: int, script: Path, fixed: bool, verdict: Verdict) -> str:
    """A run's report, under the command that would give it."""
    path = os.path.relpath(script) if script.is_relative_to(Path.cwd()) else script
    return f"$ hangproof run -n {nproc} {path}{' --fixed' if fixed else ''}\n{verdict}\n"


def conclusion(results: Sequence[Reproduction], scripts: Path) -> str:
    news = [f"News of {result.name}: {result.fixed_upstream}." for result in results if result.fixed_upstream]
    unexpected = [
        f"{name}: {expectation}, but got\n{verdict}"
        for result in results
        for name, expectation, verdict in result.unexpected
    ]
    details = "".join(f"{text}\n\n" for text in news + unexpected) or "\n"
    return f"{details}{count_of(len(unexpected), 'unexpected result')}. The scripts are in {scripts}"


def _aligned(*cells: object) -> str:
    return " ".join(str(cell).ljust(width) for cell, width in zip(cells, _COLUMNS.values(), strict=True))
