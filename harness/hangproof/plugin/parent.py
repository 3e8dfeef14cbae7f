"""pytest's own process: launch a marked test's ranks, and report for them.

The test goes through pytest's usual phases, so other plugins see nothing odd. Its setup runs the
whole job, and each phase then takes on what the ranks reported for it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from hangproof import api
from hangproof.launch import devices
from hangproof.model.errors import HangproofError
from hangproof.model.faults import parse_all
from hangproof.model.job import DEFAULT_TIMEOUT, Job, Limits
from hangproof.model.verdict import Outcome, meets
from hangproof.plugin import gpus, in_rank, is_ours, marker, measuring
from hangproof.plugin.request import Request
from hangproof.plugin.results import Results, WatchedResults
from hangproof.session import live

_RESULTS = pytest.StashKey[Results]()
_SECONDS = pytest.StashKey[float]()
_LACKS_GPUS = pytest.StashKey[marker.Case]()


def take_over(item: pytest.Item) -> None:
    """Fixtures and the test run in the ranks, never here."""
    if "runtest" in vars(item):
        return
    with contextlib.suppress(HangproofError):
        case = marker.case_of(item)
        for name in gpus.marks(case.gpus):
            item.add_marker(name)
        if shortfall := devices.shortfall(case.gpus, case.backend):
            if gpus.are_required(item.config):
                item.stash[_LACKS_GPUS] = case
            else:
                item.add_marker(pytest.mark.skip(reason=shortfall))
    vars(item).update(
        setup=functools.partial(_launch, item),
        runtest=functools.partial(_conclude, item),
        teardown=lambda: None,
    )


def _launch(item: pytest.Item) -> None:
    config = item.config
    if config.getoption("setuponly", False) or _LACKS_GPUS in item.stash:
        return
    try:
        case = marker.case_of(item)
    except HangproofError as error:
        raise pytest.fail.Exception(
            f"@pytest.mark.{marker.mark_of(item).name}: {error}", pytrace=False
        ) from None
    request = Request(
        item.nodeid,
        item.path,
        getattr(item, "originalname", item.name),
        case,
        tuple(map(str, config.invocation_params.args)),
        config.invocation_params.dir,
        _temporary(config, item.name),
        _temporary(config, "ranks"),
        measuring.settings(config),
    )
    target = api.describe_function(in_rank.run_test, [request])
    target = dataclasses.replace(target, loaded=(*target.loaded, "hangproof.plugin.warm"))
    timeout, echo = case.timeout or _timeout(item), config.getoption("capture", "no") in ("no", "tee-sys")
    faults = parse_all(case.faults)
    try:
        limits = Limits(timeout, case.stall)
        job = Job(target, case.nproc or None, case.backend, case.start, limits, faults=faults, gpus=case.gpus)
        result = live.run(job, home=config.rootpath, echo=echo)
    except HangproofError as error:
        raise pytest.fail.Exception(f"hangproof: {error}", pytrace=False) from None
    if result.signal:
        _interrupt(config, result)
    results = item.stash[_RESULTS] = (Results if case.nproc else WatchedResults)(result.verdict, case.expect)
    for rank in range(case.nproc or 1):
        results.load(config, rank, request.reports_file(rank))
    results.replay_warnings(item)


def _conclude(item: pytest.Item) -> None:
    if case := item.stash.get(_LACKS_GPUS, None):
        gpus.require(item.config, case.gpus, case.backend)
    results = item.stash[_RESULTS]
    verdict = results.verdict
    if results.deciding():
        return
    if not meets(verdict, results.expect):
        pytest.fail(api.unexpected(verdict, results.expect), pytrace=False)
    if verdict.outcome == Outcome.PASS and results.unfinished():
        pytest.fail(f"{results.unfinished()} exited before the test had finished", pytrace=False)


class ParentPlugin:
    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", gpus.MARKER)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        results = item.stash.get(_RESULTS, None)
        if results is None:
            if (
                _LACKS_GPUS in item.stash
                and report.when == "call"
                and vars(report).pop("wasxfail", None) is not None
            ):
                report.outcome = "failed"  # the test did not run, so this is not the failure that it expects
            return report
        if report.when == "call" and results.deciding():
            # The ranks have applied xfail already, knowing what was raised.
            report.outcome, report.longrepr = "passed", None
            vars(report).pop("wasxfail", None)
        results.adopt(report)
        if report.when == "setup" and report.passed:
            item.stash[_SECONDS], report.duration = report.duration, 0.0
        elif report.when == "call":
            report.duration += item.stash[_SECONDS]
        if item.config.getoption("capture", "no") != "no":
            report.sections += results.output()
        results.keeps_folder |= report.failed
        if report.when == "teardown":
            if not results.keeps_folder:
                shutil.rmtree(results.verdict.run_dir, ignore_errors=True)
            del item.stash[_RESULTS]
        return report

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """The supervisor keeps the time. pytest-timeout's own timer would end the whole run."""
        return True if is_ours(item) else None


def _timeout(item: pytest.Item) -> float | None:
    plugin: Any = item.config.pluginmanager.get_plugin("timeout") or sys.modules.get("pytest_timeout")
    seconds = plugin._get_item_settings(item).timeout if hasattr(item.config, "_env_timeout") else None
    return DEFAULT_TIMEOUT if seconds is None else (seconds if seconds > 0 else None)


def _temporary(config: pytest.Config, name: str) -> Path:
    name = re.sub(r"\W", "_", name)[:30]
    if factory := getattr(config, "_tmp_path_factory", None):
        return Path(factory.mktemp(name))
    folder = tempfile.mkdtemp(prefix=name)
    config.add_cleanup(functools.partial(shutil.rmtree, folder, ignore_errors=True))
    return Path(folder)


def _interrupt(config: pytest.Config, result: live.Result) -> None:
    capture: Any = config.pluginmanager.get_plugin("capturemanager")
    with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
        print(f"\n{result.verdict.report}", file=sys.stderr, flush=True)
    signal.raise_signal(result.signal)
