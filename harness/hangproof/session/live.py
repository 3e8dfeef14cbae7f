"""One job, from its start to its verdict. The command, the API and the pytest plugin all come through here."""

from __future__ import annotations

import contextlib
import math
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hangproof.judge.attempts import Judged
from hangproof.launch import command, ranks
from hangproof.launch.launcher import Launcher
from hangproof.model import causes
from hangproof.model.ending import Ending
from hangproof.model.errors import HangproofError, UsageError
from hangproof.model.findings import Finding
from hangproof.model.history import History
from hangproof.model.job import Job
from hangproof.model.notes import AlsoFound, Note, SilentNode
from hangproof.model.verdict import Outcome, as_json
from hangproof.rank.startup.main import is_inside_rank
from hangproof.runs import metadata, pruning
from hangproof.runs.folder import RunFolder
from hangproof.runs.sources import SourceStore
from hangproof.session import notices, pages
from hangproof.session.result import Result, judge_run, write_up
from hangproof.session.warm_up import warm_up
from hangproof.supervise import signals
from hangproof.supervise.inspector import Inspector
from hangproof.supervise.long_job import LongJob
from hangproof.supervise.monitor import Monitor
from hangproof.supervise.supervisor import Supervisor
from hangproof.supervise.unwatched import wait_unwatched

Announce = Callable[[Result], None]
_FRAMES_SHOWN = 8


def run(
    job: Job,
    out: Path | None = None,
    *,
    home: Path | None = None,
    echo: bool | None = True,
    reused: bool = True,
    html: bool | None = None,
    announce: Announce = lambda _: None,
    when_written: Announce = lambda _: None,
    forward_signals: bool = False,
    build_recorder: bool = True,
) -> Result:
    """Run a job under supervision, and return the verdict for its ranks.

    Args:
        out: Where to keep the run. By default it goes to `.hangproof` in `home`, or in the job's folder.
        echo: Whether to show the job's output as well as keep it. None gives a command our own streams.
        reused: This process will run more jobs, so it is worth preloading more, and reserving GPUs.
        html: Whether to write report.html. By default, a run that does not pass gets one.
        announce: Called with the verdict as soon as it is known, and with any that leaves the job running.
        when_written: Called with the same ones, once their reports and pages are in the run folder.
        forward_signals: Pass on the signals that do not stop us, as a wrapper around the command should.
        build_recorder: If the job is long and its ranks lack the compiled recorder, build that for later jobs.
    """
    check(job)
    folder = RunFolder.create(out, home or job.cwd)
    launcher = (
        command.CommandLauncher(job, folder, echo)
        if job.is_watched
        else ranks.RankLauncher(job, folder, echo, reused)
    )
    forwarding = signals.passed_on(launcher.send) if forward_signals else contextlib.nullcontext()
    long_job = LongJob(job, notices.say if build_recorder else None)
    with signals.deferred() as received, forwarding, contextlib.closing(long_job):
        session = Session(
            job, folder, launcher, html=html, announce=announce, when_written=when_written, long_job=long_job
        )
        return session.run(received)


def follow(job: Job, folder: RunFolder, launcher: Launcher, announce: Announce) -> Result:
    """Supervise ranks that somebody else has started. Signals that are meant for them do not end us."""
    long_job = LongJob(job, notices.say)
    with signals.deferred() as received, signals.passed_on(launcher.send), contextlib.closing(long_job):
        return Session(job, folder, launcher, announce=announce, long_job=long_job).run(received)


def check(job: Job) -> None:
    """Refuse a job that cannot run, before anything is started."""
    if is_inside_rank():
        raise UsageError(
            "a rank cannot launch a job of its own. In a test, use the `watched` marker, or none; "
            'in a script, call hangproof under `if __name__ == "__main__":`'
        )
    if not job.cwd.is_dir():
        raise UsageError(f"no such working folder: {job.cwd}")
    (command.check if job.is_watched else ranks.check)(job)


class Session:
    """The steps of one job. It meets the system only through the launcher, the inspector and the clock."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        launcher: Launcher,
        inspector: Inspector | None = None,
        clock: Callable[[], float] = time.monotonic,
        html: bool | None = None,
        announce: Announce = lambda _: None,
        when_written: Announce = lambda _: None,
        long_job: LongJob | None = None,
        supervisor: Callable[
            [Job, Launcher, Monitor, Sequence[int], Callable[[], float]], Supervisor
        ] = Supervisor,
    ) -> None:
        self._new_supervisor = supervisor
        self._job, self._folder, self._launcher, self._clock = job, folder, launcher, clock
        self._html, self._announce, self._when_written = html, announce, when_written
        self._monitor = Monitor(job, folder, launcher, inspector, clock, long_job)

    def run(self, received: Sequence[int]) -> Result:
        """`received` grows by each signal that asks us to stop."""
        job, launcher = self._job, self._launcher
        try:
            with contextlib.closing(launcher):
                launcher.start(received)
                with kept_if_possible():
                    metadata.write(self._folder, job, launcher.start_method, launcher.hash_seeds)
                with contextlib.suppress(Exception):  # the verdict will meet it too, and deal with it
                    warm_up()
                started = self._clock()
                try:
                    result, is_published = self._supervise(received)
                except Exception as error:
                    if not job.is_watched or isinstance(error, HangproofError):
                        raise
                    result, is_published = self._stand_aside(error, received, started), False
        except OSError as error:
            raise HangproofError(
                f"cannot run the {'command' if job.is_watched else 'job'}: {error}"
            ) from None
        if launcher.survivors:
            warn(f"could not kill the processes {launcher.survivors}")
        else:
            self._monitor.shrink_ledgers()
        if job.nproc:
            exit_codes = [launcher.exit_codes.get(rank) for rank in range(job.nproc)]
            result = replace(result, verdict=replace(result.verdict, exit_codes=exit_codes))
        self._publish(result, announce=not is_published)
        return replace(result, signal=received[0] if received else 0)

    def _supervise(self, received: Sequence[int]) -> tuple[Result, bool]:
        """The result, and whether it has been published."""
        supervisor = self._new_supervisor(self._job, self._launcher, self._monitor, received, self._clock)
        ending = supervisor.run(lambda ending, note: self._publish(self._judge(ending, note)))
        result = self._judge(ending)
        # A watched job's signal handlers may take minutes, so its verdict does not wait for them.
        if is_published := self._job.is_watched and bool(ending.signal):
            self._publish(result)
        supervisor.ask_to_stop(ending)
        return result, is_published

    def _stand_aside(self, error: Exception, received: Sequence[int], started: float) -> Result:
        """A failure of our own must not end the user's job."""
        where = "".join(traceback.format_exception(error, limit=-_FRAMES_SHOWN))
        warn(f"an internal error has stopped the watching; the job goes on\n{where}")
        timeout = None if self._job.report_only else self._job.limits.timeout
        deadline = math.inf if timeout is None else started + timeout
        in_time = wait_unwatched(
            self._launcher, self._monitor.may_have_ranks, received, lambda: self._clock() < deadline
        )
        own = causes.OwnFailure(f"{type(error).__name__}: {error}"[:200])
        finding = Finding(Outcome.INCONCLUSIVE, own, certain=False)
        if timeout and not in_time:
            finding = Finding(Outcome.TIMEOUT, causes.TimeLimit(timeout, None, ()), certain=False)
            finding = finding.with_notes(AlsoFound(own))
        result = write_up(Judged(History({}, SourceStore()), finding), self._folder, new_page=False)
        return replace(result, status=self._launcher.status)

    def _judge(self, ending: Ending, still_running: Note | None = None) -> Result:
        """`still_running` says what becomes of a job that has not been ended."""
        job, monitor, left_running = self._job, self._monitor, still_running is not None
        history, finding = judge_run(monitor.index, monitor.attempts, ending, job.backend, job.faults)
        if self._is_record_lost():
            if finding.outcome in (Outcome.PASS, Outcome.INCONCLUSIVE):
                finding = Finding(Outcome.INCONCLUSIVE, causes.RecordLost(), certain=False)
            else:
                finding = finding.with_notes(AlsoFound(causes.RecordLost()))
        if still_running is not None:
            finding = finding.with_notes(still_running)
        finding = finding.with_notes(*map(SilentNode, monitor.peers.silent(self._clock())))
        new_page = pages.is_wanted(finding.outcome, self._html)
        result = write_up(Judged(history, finding), self._folder, new_page=new_page)
        monitor.save(with_sources=True)
        histories = [attempt.history for attempt in monitor.attempts]
        metadata.correct_versions(self._folder, histories)
        handled = (number for log in history.ranks.values() for number in log.signals)
        return replace(
            result,
            attempts=histories,
            left_running=left_running,
            rank_signal=0 if job.is_watched else next(handled, 0),
            status=ending.status,
        )

    def _is_record_lost(self) -> bool:
        """The folder is made again for the report, but without its ledgers."""
        if self._folder.ledgers.is_dir():
            return False
        with kept_if_possible():
            self._folder.path.mkdir(parents=True, exist_ok=True)
        return True

    def _publish(self, result: Result, announce: bool = True) -> None:
        with kept_if_possible():
            self._folder.write_report(as_json(result.verdict))
        if announce:
            self._announce(result)
        try:
            pages.write(result, self._folder)
        except Exception as error:  # the verdict stands without it, and ranks may yet have to be stopped
            warn(f"could not write the page: {error!r}")
        if announce:
            self._when_written(result)
        if self._folder.out is None:
            pruning.prune(self._folder.path.parent)


@contextlib.contextmanager
def kept_if_possible() -> Iterator[None]:
    """Warn of a file that cannot be written to the run folder, and go on."""
    try:
        yield
    except OSError as error:
        warn(f"the run folder is incomplete: {error}")


def warn(message: str) -> None:
    print(f"hangproof: warning: {message}", file=sys.stderr)
