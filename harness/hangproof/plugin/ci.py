"""The diagnosis of a failed test, in JUnit XML and on GitHub. It travels on the test's report, which xdist sends."""

from __future__ import annotations

import sys
from collections.abc import Mapping

import pytest

from hangproof.model.verdict import JobFailed, Outcome, Verdict
from hangproof.report.github import MOST_ANNOTATIONS, Actions, Brief

_BRIEF = "hangproof_brief"
_ORDINARY = "hangproof_ordinary"
_MOST_LINKS = 100


def attach(report: pytest.TestReport, verdict: Verdict, is_ordinary: bool = False) -> None:
    """Put a failing verdict on a report. An ordinary failure is one that pytest's own traceback explains."""
    if verdict.outcome != Outcome.PASS:
        vars(report).update({_BRIEF: Brief.of(verdict)._asdict(), _ORDINARY: is_ordinary})


def attach_raised(report: pytest.TestReport, raised: BaseException) -> None:
    """Attach the verdict of a `JobFailed`, also one that caused this exception or is in its group (Hypothesis)."""
    errors = [raised]
    for error in errors:
        if isinstance(error, JobFailed):
            return attach(report, error.verdict)
        grouped = getattr(error, "exceptions", ())
        linked = (error.__cause__, *(grouped if isinstance(grouped, tuple) else ()))
        errors += [link for link in linked if isinstance(link, BaseException) and len(errors) < _MOST_LINKS]
    return None


class Publisher:
    """Passes on the verdicts that are attached to reports."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._actions = Actions(env)
        self._properties: dict[str, list[tuple[str, object]]] = {}
        self._annotated: dict[object, Brief] = {}

    def add(self, report: pytest.TestReport) -> None:
        if report.failed and hasattr(report, _BRIEF):
            brief = Brief(**getattr(report, _BRIEF))._replace(test=report.nodeid)
            self._actions.summarise(brief)
            # One bug fails many tests, and must leave room for the others.
            self._annotated.setdefault((brief.cause, tuple(brief.lines[0]) if brief.lines else None), brief)
            if not getattr(report, _ORDINARY):
                self._properties[report.nodeid] = _properties(brief)
        if report.when == "teardown":  # the JUnit writer reads them from this one
            report.user_properties += self._properties.pop(report.nodeid, [])

    def finish(self) -> None:
        for brief in list(self._annotated.values())[:MOST_ANNOTATIONS]:
            self._actions.annotate(brief, sys.stdout)


def _properties(brief: Brief) -> list[tuple[str, object]]:
    values = {
        "outcome": brief.outcome,
        "cause": brief.cause,
        "certain": str(brief.certain).lower(),
        "culprit_ranks": ",".join(map(str, brief.culprit_ranks)),
        "site": "{}:{}".format(*brief.sites[0]) if brief.sites else "",
        "summary": brief.summary,
        "page": brief.page,
    }
    return [(f"hangproof.{name}", value) for name, value in values.items() if value]
