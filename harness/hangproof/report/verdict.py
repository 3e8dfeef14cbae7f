"""A finding as the public Verdict, whose fields are those of report.json."""

from __future__ import annotations

import os
from typing import Any

from hangproof.model.causes import Injection
from hangproof.model.findings import Finding
from hangproof.model.history import Call, History, Position
from hangproof.model.operations import UNKNOWN
from hangproof.model.verdict import Site, Verdict
from hangproof.model.wording import count_of, name_ranks
from hangproof.report import decision, notes
from hangproof.report.causes import describe, words_of
from hangproof.report.document import Document, as_text

_MOST_HANGS = 3


def verdict_of(history: History, finding: Finding, report: Document, run_dir: str) -> Verdict:
    words, logs = words_of(finding), [log for _, log in sorted(history.ranks.items())]
    return Verdict(
        outcome=finding.outcome,
        cause=finding.cause,
        certain=finding.certain,
        culprit_ranks=list(finding.culprits),
        sites=[Site(rank, os.path.normpath(f.file), f.line, f.function) for rank, f in finding.places],
        summary=summary_of(finding),
        world_size=len(logs),
        backend=",".join(history.backends) or None,
        collectives=max((log.collectives for log in logs), default=0),
        exit_codes=[log.exit_code for log in logs],
        first_divergence=_divergence(history, finding.divergence) if finding.divergence else None,
        stacks=[
            {"rank": log.rank, "thread": entry.kind, "frames": [frame._asdict() for frame in entry.stack]}
            for log in logs
            for entry in log.stacks
        ],
        notes=[notes.describe(note) for note in finding.notes],
        report=as_text(report),
        run_dir=run_dir,
        faults=[_fault(injection) for injection in finding.injections],
        fix=words.fix or None,
        decision=decision.as_json(finding.decision) if finding.decision else None,
        blame=_blame(finding),
        slow_ranks=finding.slow_ranks,
    )


def summary_of(finding: Finding) -> str:
    """What happened, in each of the job's hangs."""
    parts = [words_of(finding).summary, *(describe(found).summary for found in finding.others)]
    if untold := parts[_MOST_HANGS:]:
        ranks = f", with {name_ranks(finding.culprits)} to blame in all" if finding.culprits else ""
        parts[_MOST_HANGS:] = [f"and {count_of(len(untold), 'more hang')}{ranks}"]
    return "; ".join(parts)


def _blame(finding: Finding) -> str | None:
    if not finding.culprits and not finding.places:
        return None
    return "observed" if finding.is_blame_observed else "inferred"


def _divergence(history: History, position: Position) -> dict[str, Any]:
    return {
        "collective": position.seq + 1,
        "group": {"name": position.group.name, "ranks": list(position.group.members)},
        "calls": [_call(call) for _, call in sorted(history.calls_at(*position).items())],
    }


def _call(call: Call) -> dict[str, Any]:
    frame, operation = call.site.user_frame, call.operation
    return {
        "rank": call.rank,
        "op": call.op,
        "elements": None if call.count == UNKNOWN else call.own_count,
        "dtype": operation.dtype or None,
        "reduce_op": operation.reduce_op or None,
        "root": None if operation.peer == UNKNOWN else operation.peer,
        "label": call.site.label or None,
        "step": call.step,
        "epoch": None if call.epoch == UNKNOWN else call.epoch,
        "file": frame.file if frame else None,
        "line": frame.line if frame else None,
    }


def _fault(injection: Injection) -> dict[str, Any]:
    frames = [(firing, firing.site.user_frame) for firing in injection.firings]
    places = [
        {"rank": firing.rank, "file": frame and frame.file, "line": frame and frame.line, "step": firing.step}
        | ({"path": firing.file} if firing.file else {})
        for firing, frame in frames
    ]
    return {"spec": injection.fault.spec, "fired": bool(places), "at": places}
