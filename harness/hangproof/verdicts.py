"""Judge a history and write the result up as a Verdict."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hangproof import adapters
from hangproof.judge.diagnose import diagnose, observed_backends
from hangproof.judge.referee import Referee
from hangproof.ledger.folder import REPORT
from hangproof.model.diagnosis import Ending
from hangproof.model.verdict import Site, Verdict
from hangproof.report.table import divergence_json
from hangproof.report.text import TextReport


def conclude(
    referee: Referee, ending: Ending, backend: str | None, run_dir: Path, notes: Sequence[str] = ()
) -> Verdict:
    history = referee.history
    diagnosis = diagnose(referee, ending, backend)
    diagnosis = replace(diagnosis, notes=(*diagnosis.notes, *notes))
    logs = [log for _, log in sorted(history.ranks.items())]
    return Verdict(
        outcome=diagnosis.outcome,
        cause=diagnosis.cause,
        certain=diagnosis.certain,
        culprit_ranks=list(diagnosis.culprits),
        sites=[Site(rank, os.path.normpath(f.file), f.line, f.function) for rank, f in diagnosis.places],
        summary=diagnosis.summary,
        world_size=len(logs),
        backend=",".join(observed_backends(history)) or None,
        collectives=max((log.collectives for log in logs), default=0),
        exit_codes=[log.exit_code for log in logs],
        first_divergence=divergence_json(history, diagnosis.divergence) if diagnosis.divergence else None,
        stacks=[
            {"rank": log.rank, "thread": thread, "frames": [frame._asdict() for frame in stack]}
            for log in logs
            for stack, thread in log.stacks
        ],
        notes=list(diagnosis.notes),
        report=TextReport(history, _cwd(), adapters.own_doing).render(diagnosis, str(run_dir / REPORT)),
        run_dir=str(run_dir),
    )


def _cwd() -> str:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return ""
