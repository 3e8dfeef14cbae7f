"""Tell the supervisor what pytest is doing, and act on what it finds."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import multiprocessing
import os
import shutil
import signal
import sys
from collections.abc import Callable, Generator, Iterator
from time import CLOCK_BOOTTIME, clock_gettime
from types import FrameType, ModuleType
from typing import Any

import pytest

from hangproof.launch.board import SIGNAL
from hangproof.model.ownership import library_of
from hangproof.model.suite import Awaits, Judgement, Processes, Step
from hangproof.plugin import outcomes
from hangproof.plugin.watch import interrupts, own_groups, verdicts, workers
from hangproof.plugin.watch.connection import Connection
from hangproof.plugin.watch.relay import Relay
from hangproof.rank.state import state

_TICKS = os.sysconf("SC_CLK_TCK")
_FOR_CLEANING_UP = 5.0  # seconds, for the rest of the phase that has hung
_BEFORE_THE_TIMEOUT = 1.5  # to give a verdict


class Renewal(enum.IntEnum):
    """What it takes for later tests to have ranks again."""

    NOTHING = 0
    FIXTURES = 1
    PROCESS = 2


class Watch:
    def __init__(self, config: pytest.Config, supervisor: Connection, relay: Relay) -> None:
        self._config, self._supervisor, self._relay = config, supervisor, relay
        self._board, self._stall = supervisor.board, supervisor.board.settings.stall
        self._step = Step()
        self._item: pytest.Item | None = None
        self._test_began, self._deadline = 0, 0.0
        self._fixtures: dict[
            object, tuple[int, int, object]
        ] = {}  # of wide scope: the setup's span, the value
        self._may_interrupt = True  # the suite's code is running, and not pytest's
        self._patience = interrupts.Patience()
        self._doomed: set[int] = set()  # the jobs that have hung, each by its first rank
        self._renewal = Renewal.NOTHING
        self._has_lost_ranks = False  # ranks have been killed, and the suite may yet wait for them
        self._is_rank = False  # pytest itself was one of those
        self._has_left_groups = False  # and their Python objects have yet to be freed
        self._judgements: list[Judgement] = []  # that no report has had yet
        self._hangs: list[Judgement] = []  # of this test
        self._told: set[tuple[str, str]] = set()  # the folder and summary of verdicts on ranks that still run
        self._reported = 0  # how many of those
        self._handler_before = signal.getsignal(SIGNAL)
        config.add_cleanup(self._close)
        self._begin_step()

    # The steps.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        self._may_interrupt = False
        if self._hangs:  # and the suite has caught what that raised
            raise self._error()
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._begin_test(item)
        with self._phase():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        with self._phase():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        with self._phase():
            try:
                return (yield)
            finally:
                self._renew(item, nextitem)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            return (yield)
        began = self._begin_step().began
        value = yield
        self._fixtures[fixturedef] = (began, self._begin_step().began, value)
        return value

    def pytest_fixture_post_finalizer(self, fixturedef: object) -> None:
        self._fixtures.pop(fixturedef, None)

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, settings: Any) -> None:
        """Stuck ranks are ended just before, as pytest-timeout would leave them, or end the whole run."""
        self._deadline = interrupts.now() + settings.timeout - min(_BEFORE_THE_TIMEOUT, settings.timeout / 4)

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> None:
        self._deadline = 0.0

    def pytest_enter_pdb(self) -> None:
        self._board.step = self._step = self._step._replace(may_hang=True)
        self._board.wants_ticks = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._may_interrupt:  # it is a subtest's
            return report
        hangs, self._reported = self._hangs[self._reported :], len(self._hangs)
        if hangs:
            verdicts.fail(item, report, hangs[0].verdict)
            for unseen in hangs[report.failed :]:
                self._discard(unseen)
        elif self._hangs and report.failed:  # it only follows from the hang
            report.outcome, report.longrepr = "passed", None
        self._pass_on_verdicts(report)
        if report.when == "teardown":
            self._end_test(item)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if self._board.has_jobs and excinfo.type is KeyboardInterrupt:
            self._may_interrupt = False
            self._supervisor.interrupt()
            self._fetch()
            self._has_lost_ranks = True
            for judgement in self._judgements:
                print(f"\n{judgement.verdict.report}", file=sys.stderr, flush=True)
            self._judgements.clear()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        self._may_interrupt = False
        self._begin_test(None)
        self._guard_last_hooks(session)
        return (yield)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._board.has_supervisor and (printed := self._supervisor.warnings()):
            terminalreporter.write_line(printed)

    def _begin_test(self, item: pytest.Item | None) -> None:
        if self._has_left_groups:  # not sooner, as pytest holds the last test's frames until it has ended
            self._has_left_groups = False
            own_groups.free()
        self._item, self._hangs, self._reported = item, [], 0
        self._step = Step(self._step.number, self._step.test + 1, item.nodeid if item else "")
        self._step = self._step._replace(may_hang=bool(item and item.get_closest_marker("unwatched")))
        self._test_began = self._begin_step().began

    def _end_test(self, item: pytest.Item) -> None:
        if self._hangs:
            del item.stash[outcomes.VERDICT]
            multiprocessing.active_children()  # reaps the dead
        self._hangs, self._board.wants_ticks = [], False
        self._supervisor.leave_job()

    def _begin_step(self) -> Step:
        began, deadline = int(clock_gettime(CLOCK_BOOTTIME) * _TICKS), self._deadline if self._item else 0.0
        self._step = self._step._replace(number=self._step.number + 1, began=began, deadline=deadline)
        self._board.step = self._step
        if signal.getsignal(SIGNAL) != self._on_signal:
            with contextlib.suppress(ValueError):  # not the main thread. The ranks are ended all the same
                signal.signal(SIGNAL, self._on_signal)
        return self._step

    @contextlib.contextmanager
    def _phase(self) -> Iterator[None]:
        """Run some of the suite's code, which may be interrupted. Raise if ranks have hung in it."""
        __tracebackhide__ = True
        self._begin_step()
        self._patience.restart(self._stall)
        hangs = len(self._hangs)
        try:
            with self._interruptible():
                yield
        except (Exception, pytest.fail.Exception, pytest.skip.Exception, SystemExit):
            self._fetch()
            if len(self._hangs) == hangs:
                raise
        else:
            self._fetch()
        if len(self._hangs) > hangs:
            raise self._error() from None

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        before, self._may_interrupt = self._may_interrupt, True
        try:
            yield
        finally:
            self._may_interrupt = before

    def _close(self) -> None:
        self._may_interrupt = False
        self._fetch()
        for judgement in self._judgements:
            self._discard(judgement)
        if self._has_lost_ranks:
            interrupts.at_exit()
        with contextlib.suppress(ValueError, TypeError):
            signal.signal(SIGNAL, self._handler_before)

    # What the supervisor finds.

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        supervisor, hangs = self._supervisor, len(self._hangs)
        if os.getpid() != supervisor.pid or supervisor.is_busy or not self._board.has_supervisor:
            return
        news = supervisor.news()
        if news.in_doubt:
            supervisor.answer({job.ranks[0]: workers.awaited(frame, job) for job in news.in_doubt})
        if not self._may_interrupt:
            return
        if any(job.ranks[0] not in self._doomed for job in news.doomed):
            self._fetch()
        if len(self._hangs) > hangs or (self._board.wants_ticks and self._patience.is_over(frame)):
            self._patience.restart(min(self._stall, _FOR_CLEANING_UP) if self._item else math.inf)
            raise self._error()

    def _error(self) -> BaseException:
        text = (
            verdicts.text_of(self._hangs[0].verdict)
            if self._hangs
            else "hangproof has ended the ranks that this needs"
        )
        return pytest.fail.Exception(text, pytrace=False) if self._item else pytest.exit.Exception(text, 1)

    def _fetch(self, has_failed: bool = False) -> None:
        """Wait for the verdicts that are due."""
        judgements = None
        while judgements is None and self._board.has_jobs:
            news, judgements = self._supervisor.judge(has_failed)
            for job in news.doomed:
                if job.ranks[0] not in self._doomed:
                    self._let_go(job)
        for judgement in judgements or ():
            if judgement.has_ended_ranks and judgement.test == self._step.test and not has_failed:
                self._note_hang(judgement)
            else:
                self._judgements.append(judgement)

    def _note_hang(self, judgement: Judgement) -> None:
        self._hangs.append(judgement)
        if self._item:
            self._item.stash[outcomes.VERDICT] = self._hangs[0].verdict

    def _let_go(self, job: Processes) -> None:
        """Find who holds the job's ranks, before they are killed."""
        self._doomed.add(job.ranks[0])
        if self._item and (cancel := getattr(self._config.hook, "pytest_timeout_cancel_timer", None)):
            cancel(item=self._item)  # we see to it that the test ends
        self._has_lost_ranks = self._board.wants_ticks = True
        self._is_rank = self._supervisor.pid in job.ranks
        if self._is_rank:
            state.install_once(interrupts.ignore_own_launcher)
        self._renewal = max(self._renewal, self._renewal_for(job))
        pools = workers.pools_with(job.ranks)
        answer: Awaits = "the job" if pools else "nothing"
        self._supervisor.answer({job.ranks[0]: answer})
        # A worker that is killed keeps its pool's lock, and a pool waits for ever for a task that is lost.
        for pool in pools:
            with self._interruptible(), contextlib.suppress(Exception, pytest.fail.Exception):
                self._patience.restart(_FOR_CLEANING_UP)
                pool.terminate()

    def _renewal_for(self, job: Processes) -> Renewal:
        pids, fixtures = {*job.ranks, *job.launchers}, self._fixtures.values()
        is_in_a_fixture = workers.is_held(pids, (value for *_, value in fixtures))
        # The tick in which a setup ends is also that in which the test begins.
        if any(began <= job.began < ended + is_in_a_fixture for began, ended, _ in fixtures):
            return Renewal.FIXTURES
        lasting = workers.lasting_values(getattr(self._item, "cls", None))
        if 0 < job.began < self._test_began or workers.is_held(pids, lasting):
            return Renewal.PROCESS
        return Renewal.FIXTURES if is_in_a_fixture else Renewal.NOTHING

    def _renew(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        renewal, self._renewal = self._renewal, Renewal.NOTHING
        self._relay.is_needed |= renewal == Renewal.PROCESS
        try:
            if renewal or self._hangs:  # a hook may have raised before pytest came to its own teardown
                # No hook tears down the fixtures of a wider scope. The private name may go when one does.
                item.session._setupstate.teardown_exact(None if renewal else nextitem)
        finally:
            if self._hangs and self._is_rank:
                own_groups.leave()
                self._has_left_groups = True

    def _pass_on_verdicts(self, report: pytest.TestReport) -> None:
        has_failed = report.failed and not self._hangs
        if has_failed:
            self._fetch(has_failed=True)
        judgements, self._judgements = self._judgements, []
        own = [judgement for judgement in judgements if judgement.test == self._step.test]
        shown = verdicts.explain(report, own) if has_failed else []
        self._supervisor.kept |= {judgement.verdict.run_dir for judgement in shown}
        for judgement in judgements:
            finding = (judgement.verdict.run_dir, judgement.verdict.summary)
            is_meant = self._step.may_hang and judgement in own
            if judgement not in shown and finding not in self._told and not is_meant:
                verdicts.warn(self._config, judgement)
            if judgement.is_final:
                self._told.discard(finding)
            else:
                self._told.add(finding)
            self._discard(judgement)

    def _discard(self, judgement: Judgement) -> None:
        folder = judgement.verdict.run_dir
        if judgement.is_final and not judgement.is_wanted and folder not in self._supervisor.kept:
            shutil.rmtree(folder, ignore_errors=True)

    def _guard_last_hooks(self, session: pytest.Session) -> None:
        """A conftest.py that closes its ranks may hang, or find them dead. That must not cost the summary."""

        def guarded(function: Callable[..., object], *args: object) -> None:
            self._hangs = []
            self._board.wants_ticks = self._has_lost_ranks
            try:
                with self._phase():
                    function(*args)
            except (Exception, pytest.fail.Exception):
                if not self._has_lost_ranks:
                    raise
            if self._hangs:
                print(f"\n{self._hangs[0].verdict.report}", file=sys.stderr, flush=True)
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

        for hook in (self._config.hook.pytest_sessionfinish, self._config.hook.pytest_unconfigure):
            for each in hook.get_hookimpls():
                if not (each.wrapper or each.hookwrapper) and _is_the_suites(each.plugin):
                    each.function = functools.partial(guarded, each.function)  # type: ignore[misc]


def _is_the_suites(plugin: object) -> bool:
    """A conftest.py or a plugin of its own. pytest's runner counts too: it tears down the fixtures that are left."""
    module = plugin if isinstance(plugin, ModuleType) else sys.modules.get(type(plugin).__module__)
    file = getattr(module, "__file__", None) or "<unknown>"
    return not library_of(file) or getattr(module, "__name__", "") == "_pytest.runner"
