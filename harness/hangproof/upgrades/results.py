"""How one job ended on one set of releases, and whether that is worse than before."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hangproof.model.verdict import Outcome

FAIL = "fail"  # a test that failed with no verdict of its own
SKIPPED = "skipped"
UNAVAILABLE = "unavailable"  # the releases could not be installed, imported or run
OUTCOMES = (*map(str, Outcome), FAIL, SKIPPED, UNAVAILABLE)
FRAMEWORKS = ("torch", "pytorch-lightning", "lightning")  # whose releases are always noted
# One bug gives any of the first three, depending on sizes and limits.
_KINDS = {"hang": "hang", "desync": "hang", "timeout": "hang", "crash": FAIL}

Versions = Mapping[str, str]  # by package, with "python"


@dataclass(frozen=True)
class Result:
    outcome: str
    cause: str | None = None
    summary: str = ""
    verdict: Mapping[str, Any] = field(default_factory=dict)  # as in report.json, if there is one
    collectives: list[dict[str, Any]] | None = None  # of a job that passed: see `collectives.py`

    @classmethod
    def of(cls, verdict: Mapping[str, Any], collectives: list[dict[str, Any]] | None = None) -> Result:
        cause = verdict["cause"] and str(verdict["cause"])
        return cls(str(verdict["outcome"]), cause, verdict["summary"], verdict, collectives)

    @property
    def kind(self) -> str:
        return _KINDS.get(self.outcome, self.outcome)

    @property
    def failed(self) -> bool:
        return self.kind in ("hang", FAIL)

    @property
    def conclusive(self) -> bool:
        return self.failed or self.outcome == Outcome.PASS

    def __str__(self) -> str:
        return f"{self.outcome} ({self.cause})" if self.cause else self.outcome


@functools.cache
def installed_versions() -> Versions:
    """Those of this process."""
    versions = {"python": "{}.{}".format(*sys.version_info)}
    for package in FRAMEWORKS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package).partition("+")[0]
    return versions


def is_regression(before: Result | None, now: Result) -> bool:
    """A failure that was not known, or a hang where the job used to fail cleanly."""
    if not now.failed:
        return False
    return before is None or not before.failed or (now.kind == "hang" and before.kind != "hang")


def is_news(before: Result | None, now: Result) -> bool:
    """A known failure has gone, or a hang has become a clean one."""
    if before is None or not before.failed or not now.conclusive:
        return False
    return now.kind != before.kind and not is_regression(before, now)
