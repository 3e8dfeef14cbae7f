"""Judge a history and write the result up as a Verdict."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hangproof import frameworks
from hangproof.judge import attempts, injected
from hangproof.judge.diagnose import diagnose, observed_backends
from hangproof.judge.referee import Referee
from hangproof.model.diagnosis import Diagnosis, Ending, Injection
from hangproof.model.faults import Fault
from hangproof.model.history import History
from hangproof.model.verdict import Cause, Outcome, Site, Verdict
from hangproof.model.wording import count_of
from hangproof.report.table import divergence_json
from hangproof.report.text import TextReport
from hangproof.runs.folder import RunFolder, is_our_page
from hangproof.runs.identity import Seating
from hangproof.runs.index import Census
from hangproof.runs.sources import SourceStore
from hangproof.session.pages import Page

_WEIGHT = ("unknown", "exited", "signal", "timeout", "stall", "proof")


def conclude(
    referee: Referee,
    ending: Ending,
    backend: str | None,
    run_dir: Path,
    faults: Sequence[Fault] = (),
    page: Page | None = None,
    seating: Seating | None = None,
) -> Verdict:
    history = referee.history
    diagnosis = injected.account(diagnose(referee, ending, backend), faults, history, [history])
    return write_up(history, diagnosis, run_dir, page, seating)


def conclude_watch(
    census: Census,
    referees: list[Referee],
    ending: Ending,
    backend: str | None,
    run_dir: Path,
    faults: Sequence[Fault],
    notes: Sequence[str] = (),
    page: Page | None = None,
) -> Verdict:
    """Over every attempt and node. Each node, and `explain`, comes to the same verdict from the same folders."""
    last = [attempt for attempt in census.attempts if referees and attempt.history is referees[-1].history]
    stayed = {seat.folder for attempt in last for seat in attempt.seating.values()} or census.nodes
    endings = [
        ending,
        *(node.ending for name, node in census.nodes.items() if node.ending and name in stayed),
    ]
    referees = referees or [Referee(History({}, census.sources))]
    for referee in referees:
        referee.history.bystanders = [stack for node in census.nodes.values() for stack in node.bystanders]
    decisive = max(endings, key=lambda ending: (_WEIGHT.index(ending.reason), bool(ending.status)))
    cut_off = len(census.nodes) > 1 and decisive.reason not in ("exited", "unknown")
    history, diagnosis = attempts.decide(referees, decisive, backend, cut_off)
    if census.unreadable and diagnosis.cause == Cause.NO_PROCESS_GROUP:
        summary = (
            f"nothing failed, but {count_of(len(census.unreadable), 'ledger')} could not be written or read"
        )
        diagnosis = Diagnosis(
            Outcome.INCONCLUSIVE, Cause.MISSING_RECORD, False, summary, fix="is the disk full?"
        )
    diagnosis = injected.account(diagnosis, faults, history, [referee.history for referee in referees])
    seating = next((a.seating for a in census.attempts if a.history.slots is history.slots), None)
    return write_up(history, replace(diagnosis, notes=(*diagnosis.notes, *notes)), run_dir, page, seating)


def write_up(
    history: History, diagnosis: Diagnosis, run_dir: Path, page: Page | None, seating: Seating | None = None
) -> Verdict:
    """Without a `page` to come, the report points to the one that the folder has, if any."""
    diagnosis = replace(diagnosis, notes=(*diagnosis.notes, *_lacks_source(history, diagnosis)))
    earlier = RunFolder(run_dir).page
    full_report = (
        page.note(history, diagnosis, seating or {}) if page else str(earlier) * is_our_page(earlier)
    )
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
        report=TextReport(history, _cwd(), frameworks.own_doing).render(diagnosis, full_report),
        run_dir=str(run_dir),
        faults=[_fault_json(injection) for injection in diagnosis.injections],
    )


def _lacks_source(history: History, diagnosis: Diagnosis) -> list[str]:
    """The rules that tell an extra call from a skipped one read the conditions around it."""
    sources = history.sources
    if not (diagnosis.divergence and isinstance(sources, SourceStore) and sources.foreign):
        return []
    return [
        f"the source of {os.path.basename(frame.file)} is neither in the record nor on this machine, "
        "so the choice of rank and line rests on the calls alone"
        for _, frame in diagnosis.places[:1]
        if sources.text(frame.file, frame.line) is None
    ]


def _fault_json(injection: Injection) -> dict[str, Any]:
    frames = [(firing, firing.site.user_frame) for firing in injection.firings]
    places = [
        {"rank": firing.rank, "file": frame and frame.file, "line": frame and frame.line, "step": firing.step}
        for firing, frame in frames
    ]
    return {"spec": injection.spec, "fired": bool(places), "at": places}


def _cwd() -> str:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return ""
