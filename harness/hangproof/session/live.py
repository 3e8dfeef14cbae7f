"""One run, from Job to Verdict. The command, the API and the pytest plugin all come through here."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hangproof.launch import command as commands
from hangproof.launch import devices, environment, targets
from hangproof.launch.command import Command
from hangproof.launch.ranks import Ranks
from hangproof.model.diagnosis import Ending
from hangproof.model.errors import HangproofError, UsageError
from hangproof.model.history import History
from hangproof.model.job import Job
from hangproof.model.verdict import Verdict, as_json
from hangproof.rank.startup import main as rank_main
from hangproof.runs import metadata, pruning
from hangproof.runs.attempt import RunRecord
from hangproof.runs.folder import RunFolder
from hangproof.runs.node import NodeState
from hangproof.runs.source_saver import Checkpoint
from hangproof.session.pages import Page
from hangproof.session.verdicts import conclude, conclude_watch
from hangproof.supervise import signals
from hangproof.supervise.lookout import Lookout
from hangproof.supervise.supervisor import Supervisor
from hangproof.supervise.watcher import Watcher

LEFT_RUNNING = "the job has been left running"


class Result(NamedTuple):
    verdict: Verdict
    signal: int  # the signal that interrupted the supervisor, or 0
    rank_signal: int = 0  # one that made a rank exit early
    status: int | None = None  # of a watched command that exited by itself
    attempts: Sequence[History] = ()


def run(
    job: Job,
    out: Path | None = None,
    *,
    home: Path | None = None,
    echo: bool | None = True,
    reused: bool = True,
    announce: Callable[[Verdict], None] = lambda _: None,
    forward_signals: bool = False,
    html: bool | None = None,
) -> Result:
    """Run a job under supervision, and return the verdict for its ranks."""
    if job.is_watched:
        return _watch_job(
            job, out, home=home, echo=echo, announce=announce, stands_for_command=forward_signals, html=html
        )
    return _run_job(job, out, home=home, echo=bool(echo), reused=reused, announce=announce, html=html)


def _run_job(
    job: Job,
    out: Path | None = None,
    *,
    home: Path | None = None,
    echo: bool = True,
    reused: bool = True,
    announce: Callable[[Verdict], None] = lambda _: None,
    html: bool | None = None,
) -> Result:
    """`home` is where `.hangproof` goes. `reused` says that this process will run more jobs.

    `html` says whether to write report.html. By default, a run that does not pass gets one.
    """
    check(job)
    assert job.nproc
    folder = RunFolder.create(out, home or job.cwd)
    record, ranks, page = RunRecord(folder, job.nproc), Ranks(job, folder, echo), Page(folder, html)
    with signals.deferred() as received:
        try:
            with contextlib.closing(ranks):
                ranks.start(reused, received)
                with kept_if_possible():
                    start = "fork" if ranks.forked else "spawn"
                    metadata.describe(folder, job, ranks.hash_seeds, world_size=job.nproc, start=start)
                supervisor = Supervisor(ranks, record, received)
                ending = supervisor.watch(job.limits)
                supervisor.take_stacks(ending)
                verdict = conclude(
                    supervisor.referee, ending, job.backend, folder.path, job.faults, page, record.seating
                )
                rank_signal = next(
                    (log.signals[0] for log in record.history.ranks.values() if log.signals), 0
                )
                with kept_if_possible():
                    NodeState(record.fates(folder), ending, sources=record.sources.as_json()).save(folder)
                supervisor.ask_to_stop(ending)
        except OSError as error:
            raise HangproofError(f"cannot run the job: {error}") from None
        verdict = replace(verdict, exit_codes=[ranks.exit_codes.get(rank) for rank in range(job.nproc)])
        for seat in () if ranks.survivors else record.seating.values():
            metadata.shrink(seat.stem)
        _publish(verdict, folder, page, announce, ranks.survivors)
    return Result(verdict, received[0] if received else 0, rank_signal, attempts=[record.history])


def _watch_job(
    job: Job,
    out: Path | None = None,
    *,
    home: Path | None = None,
    echo: bool | None = None,
    announce: Callable[[Verdict], None] = lambda _: None,
    stands_for_command: bool = False,
    html: bool | None = None,
) -> Result:
    """`announce` also gets findings that leave the job running. With `stands_for_command`, our signals are its."""
    check(job)
    folder = RunFolder.create(out, home or job.cwd)
    command = Command(job, folder, echo)
    lookout, page = Lookout(command, folder), Page(folder, html)
    lookout.census.checkpoint = Checkpoint(folder, lookout.census.sources)

    def judge(ending: Ending, *notes: str) -> Verdict:
        now = time.monotonic()
        silent = [name for name in lookout.peers.states if lookout.peers.is_silent(name, now)]
        notes += tuple(
            f"the node that writes {name} has gone silent, so its record may be stale" for name in silent
        )
        verdict = conclude_watch(
            lookout.census, lookout.referees, ending, job.backend, folder.path, job.faults, notes, page
        )
        lookout.state.sources = lookout.census.sources.as_json()
        lookout.save()
        metadata.correct_versions(folder, [referee.history for referee in lookout.referees])
        return verdict

    def report(ending: Ending) -> None:
        _publish(judge(ending, LEFT_RUNNING), folder, page, announce)

    forwarding = signals.passed_on(command.send) if stands_for_command else contextlib.nullcontext()
    with signals.deferred() as received, forwarding:
        watcher = Watcher(job, command, lookout, received)
        try:
            with contextlib.closing(command):
                with kept_if_possible():
                    metadata.describe(folder, job, start="watch")
                command.start(received)
                ending = watcher.watch(report)
                watcher.freeze(ending)
                verdict = judge(ending)
                if ending.signal:
                    _publish(verdict, folder, page, announce)  # now: the handlers may take long
                    watcher.ask_to_stop(ending)
        except OSError as error:
            raise HangproofError(f"cannot run the command: {error}") from None
        lookout.shrink()
        _publish(verdict, folder, page, (lambda _: None) if ending.signal else announce, command.survivors)
    return Result(
        verdict,
        received[0] if received else 0,
        status=ending.status,
        attempts=[r.history for r in lookout.referees],
    )


def _publish(
    verdict: Verdict,
    folder: RunFolder,
    page: Page,
    announce: Callable[[Verdict], None],
    survivors: Sequence[int] = (),
) -> None:
    if survivors:
        print(f"hangproof: warning: could not kill the processes {survivors}", file=sys.stderr)
    with kept_if_possible():
        folder.write_report(as_json(verdict))
    announce(verdict)
    try:
        page.write(verdict)
    except Exception as error:  # the verdict stands without it, and ranks may yet have to be stopped
        print(f"hangproof: warning: could not write the page: {error!r}", file=sys.stderr)
    if folder.out is None:
        pruning.prune(folder.path.parent)


def check(job: Job) -> None:
    if rank_main.is_inside_rank():
        raise UsageError(
            "a rank cannot launch a job of its own. In a test, use the `watched` marker, or none; "
            'in a script, call hangproof under `if __name__ == "__main__":`'
        )
    if job.nproc is None:
        return commands.check(job)
    targets.check(job)
    if job.backend == "nccl" and (shortfall := devices.nccl_shortfall(job.nproc, job.env, job.python)):
        raise UsageError(f"{shortfall}; gloo runs on CPU")
    environment.hash_seed(environment.for_rank(job, job.nproc - 1, 0, "", ""))
    return None


@contextlib.contextmanager
def kept_if_possible() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        print(f"hangproof: warning: the run folder is incomplete: {error}", file=sys.stderr)
