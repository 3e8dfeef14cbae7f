"""What the verdicts on a test's ranks make of its reports. Only a hang changes an outcome."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import pytest

from hangproof.model.suite import Judgement
from hangproof.model.verdict import Outcome, Verdict
from hangproof.plugin import ci

_BROKEN = (Outcome.DESYNC, Outcome.HANG)


class DesyncWarning(UserWarning):
    """The ranks of a test that has passed made calls that do not match."""


def text_of(verdict: Verdict) -> str:
    return verdict.report.replace("raise --stall.", "raise hangproof_stall.")


def fail(item: pytest.Item, report: pytest.TestReport, verdict: Verdict) -> None:
    """Show the report in place of whatever the test made of its ranks' deaths."""
    if not hasattr(report, "wasxfail") or report.passed:
        raised = pytest.CallInfo.from_call(
            lambda: pytest.fail(text_of(verdict), pytrace=False), "call"
        ).excinfo
        assert raised
        report.outcome, report.longrepr = "failed", item.repr_failure(raised)
    ci.attach(report, verdict)


def explain(report: pytest.TestReport, judgements: Sequence[Judgement]) -> list[Judgement]:
    """Add to a test's own failure what went wrong in its ranks. Return the verdicts that are shown."""
    shown = [each for each in judgements if each.verdict.outcome not in (Outcome.PASS, Outcome.INCONCLUSIVE)]
    for each in shown:
        if add_section := getattr(
            report.longrepr, "addsection", None
        ):  # `--show-capture` hides the other kind
            add_section("hangproof", text_of(each.verdict))
        else:
            report.sections.append(("hangproof", text_of(each.verdict)))
        ci.attach(report, each.verdict, is_ordinary=each.verdict.outcome not in _BROKEN)
    return shown


def warn(config: pytest.Config, judgement: Judgement) -> None:
    """Past the warning filters, which could make it an error."""
    verdict = judgement.verdict
    if verdict.outcome in _BROKEN:
        text = "\n".join(line for line in verdict.report.splitlines() if "Full report: " not in line).strip()
        file, line = (verdict.sites[0].file, verdict.sites[0].line) if verdict.sites else ("", 0)
        message = warnings.WarningMessage(DesyncWarning(text), DesyncWarning, file, line)
        config.hook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": message,
                "when": "runtest",
                "nodeid": judgement.nodeid,
                "location": None,
            }
        )
