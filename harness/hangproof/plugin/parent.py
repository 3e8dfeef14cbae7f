"""pytest's own process: launch a marked test's ranks, and report for them.

The test goes through pytest's usual phases, so other plugins see nothing odd. Its setup runs the
whole job, and each phase then shows what the ranks reported for it.
"""

from __future__ import annotations

import contextlib
import functools
import shutil
from collections.abc import Generator

import pytest

from hangproof import api
from hangproof.launch import devices
from hangproof.model.errors import HangproofError
from hangproof.model.verdict import Outcome, meets
from hangproof.plugin import ci, gpus, marker, outcomes, versions
from hangproof.plugin.rank_reports import RankReports
from hangproof.session import pages

_NAME = "hangproof-parent"
_REPORTS = pytest.StashKey[RankReports]()
_KEEPS_RUN = pytest.StashKey[bool]()
_JOB_SECONDS = pytest.StashKey[float]()
_LACKS_GPUS = pytest.StashKey[marker.Case]()


def take_over(item: pytest.Item) -> None:
    """Make a marked test run in new processes. Neither it nor its fixtures run here."""
    if "runtest" in vars(item):
        return
    if not item.config.pluginmanager.has_plugin(_NAME):
        item.config.pluginmanager.register(_ParentPlugin(), _NAME)
    with contextlib.suppress(HangproofError):  # a wrong marker fails its test, in the setup
        case = marker.case_of(item)
        for name in gpus.marks(case.gpus):
            item.add_marker(name)
        if shortfall := devices.shortfall(case.gpus, case.backend):
            if gpus.are_required(item.config):
                item.stash[_LACKS_GPUS] = case
            else:
                item.add_marker(pytest.mark.skip(reason=shortfall))
    # No hook can keep pytest from running a test's fixtures, so the item's own methods are replaced.
    # That may go when one can.
    vars(item).update(
        setup=functools.partial(_launch, item),
        runtest=functools.partial(_conclude, item),
        teardown=lambda: None,
    )


def _launch(item: pytest.Item) -> None:
    """The test's setup phase: run the whole job, and keep what its ranks reported."""
    config = item.config
    if config.getoption("setuponly", False) or _LACKS_GPUS in item.stash:
        return
    if problem := versions.problem():
        pytest.fail(problem, pytrace=False)
    try:
        case = marker.case_of(item)
    except HangproofError as error:
        raise pytest.fail.Exception(
            f"@pytest.mark.{marker.mark_of(item).name}: {error}", pytrace=False
        ) from None
    from hangproof.plugin import job  # only now, as it imports private names of pytest's

    try:
        ranks = job.run(item, case)
    except HangproofError as error:
        raise pytest.fail.Exception(f"hangproof: {error}", pytrace=False) from None
    item.stash[outcomes.VERDICT] = ranks.verdict
    item.stash[_KEEPS_RUN] = pages.is_requested()
    item.stash[_REPORTS] = ranks
    ranks.replay_warnings(item)


def _conclude(item: pytest.Item) -> None:
    """The test's call phase: fail for what only the verdict shows, such as a hang."""
    if case := item.stash.get(_LACKS_GPUS, None):
        gpus.require(item.config, case.gpus, case.backend)
    ranks = item.stash[_REPORTS]
    if ranks.deciding():
        return
    if not meets(ranks.verdict, ranks.expect):
        pytest.fail(api.unexpected(ranks.verdict, ranks.expect), pytrace=False)
    if ranks.verdict.outcome == Outcome.PASS and ranks.unfinished():
        pytest.fail(f"{ranks.unfinished()} exited before the test had finished", pytrace=False)


class _ParentPlugin:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if _REPORTS in item.stash:
            _complete(item, report)
        elif _LACKS_GPUS in item.stash and report.when == "call" and hasattr(report, "wasxfail"):
            del report.wasxfail  # the test did not run, so this is not the failure that it expects
            report.outcome = "failed"
        return report

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """Keep pytest-timeout from timing a marked test, which could end the whole run. The supervisor does it."""
        return True if marker.is_marked(item) else None


def _complete(item: pytest.Item, report: pytest.TestReport) -> None:
    """Make the report of a phase say what happened in the ranks. After the last, forget the job."""
    ranks = item.stash[_REPORTS]
    if report.when == "call" and ranks.deciding():
        # The ranks have applied xfail already, knowing what was raised.
        report.outcome, report.longrepr = "passed", None
        vars(report).pop("wasxfail", None)
    ranks.copy_to(report)
    if report.when == "call":
        ranks.log_subtests(item, report)
    if report.failed:
        report.sections += ranks.hypothesis()
        ci.attach(report, ranks.verdict, is_ordinary=bool(ranks.deciding()))
        item.stash[_KEEPS_RUN] = True
    if item.config.getoption("capture", "no") != "no":
        report.sections += ranks.output()
    if report.when == "setup" and report.passed:  # the job ran now, but `--durations` should blame the call
        item.stash[_JOB_SECONDS], report.duration = report.duration, 0.0
    elif report.when == "call":
        report.duration += item.stash[_JOB_SECONDS]
    elif report.when == "teardown":
        if not item.stash[_KEEPS_RUN]:
            shutil.rmtree(ranks.verdict.run_dir, ignore_errors=True)
        del item.stash[_REPORTS], item.stash[outcomes.VERDICT]
