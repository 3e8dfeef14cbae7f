"""One run, from Job to Verdict. The command, the API and the pytest plugin all come through here."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hangproof.launch import devices, environment, signals, targets
from hangproof.launch.ranks import Ranks
from hangproof.launch.supervisor import Supervisor
from hangproof.ledger import archive
from hangproof.ledger.folder import RunFolder
from hangproof.ledger.run import RunRecord
from hangproof.model.errors import HangproofError, UsageError
from hangproof.model.job import Job
from hangproof.model.verdict import Verdict, as_json
from hangproof.rank import main as rank_main
from hangproof.verdicts import conclude


class Result(NamedTuple):
    verdict: Verdict
    signal: int  # the signal that interrupted the supervisor, or 0
    rank_signal: int = 0  # one that made a rank exit early


def run_job(
    job: Job,
    out: Path | None = None,
    *,
    home: Path | None = None,
    echo: bool = True,
    reused: bool = True,
    announce: Callable[[Verdict], None] = lambda _: None,
) -> Result:
    """`home` is where `.hangproof` goes. `reused` says that this process will run more jobs."""
    check(job)
    folder = RunFolder.create(out, home or job.cwd)
    record, ranks = RunRecord(folder, job.nproc), Ranks(job, folder, echo)
    with signals.deferred() as received:
        try:
            with contextlib.closing(ranks):
                archive.describe(folder, world_size=job.nproc, backend=job.backend)
                ranks.start(reused, received)
                start = "fork" if ranks.forked else "spawn"
                archive.describe(
                    folder,
                    world_size=job.nproc,
                    backend=job.backend,
                    start=start,
                    hash_seeds=ranks.hash_seeds,
                )
                supervisor = Supervisor(ranks, record, received)
                ending = supervisor.watch(job.limits)
                supervisor.take_stacks(ending)
                verdict = conclude(supervisor.referee, ending, job.backend, folder.path)
                rank_signal = next(
                    (log.signals[0] for log in record.history.ranks.values() if log.signals), 0
                )
                with _kept_if_possible():
                    archive.store_ending(folder, record, ending)
                supervisor.ask_to_stop(ending)
        except OSError as error:
            raise HangproofError(f"cannot run the job: {error}") from None
        verdict = replace(verdict, exit_codes=[ranks.exit_codes.get(rank) for rank in range(job.nproc)])
        if ranks.survivors:
            print(f"hangproof: warning: could not kill the processes {ranks.survivors}", file=sys.stderr)
        with _kept_if_possible():
            archive.shrink(record)
            folder.write_report(as_json(verdict))
        announce(verdict)
    return Result(verdict, received[0] if received else 0, rank_signal)


def check(job: Job) -> None:
    if rank_main.inside_rank:
        raise UsageError(
            "a rank cannot launch a job of its own. In a test, drop the `ranks` marker; "
            'in a script, call hangproof under `if __name__ == "__main__":`'
        )
    targets.check(job)
    if job.backend == "nccl" and (shortfall := devices.nccl_shortfall(job.nproc, job.env)):
        raise UsageError(f"{shortfall}; gloo runs on CPU")
    environment.hash_seed(environment.for_rank(job, job.nproc - 1, 0, "", ""))


@contextlib.contextmanager
def _kept_if_possible() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        print(f"hangproof: warning: the run folder is incomplete: {error}", file=sys.stderr)
