"""Ranks that disagree, although all their calls match.

models.py     which ranks' records are of one model, and whether the job averages it by hand
signs.py      trouble that every record shows: the warnings on a pass
drift.py      under --compare-ranks, replicated parameters that differ
data.py       the same, for ranks that train on the same data
metrics.py    the same, for a monitored metric that differs
"""

from __future__ import annotations

from hangproof.judge.silent import data, drift, metrics, signs
from hangproof.judge.silent.models import shared_models
from hangproof.model import notes
from hangproof.model.findings import Finding
from hangproof.model.history import History
from hangproof.model.verdict import Outcome


def add_to(finding: Finding, history: History) -> Finding:
    """A disagreement turns a pass into a desync. Beside a hang it is a note, as the hang has to be mended first."""
    if finding.outcome not in (Outcome.PASS, Outcome.HANG, Outcome.DESYNC):
        return finding
    models = shared_models(history)
    found = [*filter(None, map(data.repeated, models)), *metrics.differing(history)]
    if finding.outcome != Outcome.PASS:  # after calls that do not match, weights differ as a matter of course
        return finding.with_notes(*(notes.AlsoFound(each.evidence) for each in found))
    warnings = []
    for model in models:
        own = signs.of(model)
        drifted = drift.find(model, own)
        found += [drifted] if drifted else []
        explanation = getattr(drifted.evidence, "sign", None) if drifted else None
        warnings += [notes.MayDrift(sign) for sign in own if sign is not explanation]
    if not found:
        return finding.with_notes(*dict.fromkeys(warnings), *_extent(history))
    first, *rest = sorted(found, key=lambda each: getattr(each.evidence, "step", 0))
    others = [notes.AlsoFound(each.evidence) for each in rest]
    return first.with_notes(*others, *dict.fromkeys(warnings), *finding.notes)


def _extent(history: History) -> list[notes.Note]:
    """What a pass under --compare-ranks stands on."""
    logs = [log.training for log in history.ranks.values() if log.training.is_compared]
    if not logs:
        return []
    models = [model for each in logs for model in each.models.values()]
    compared = notes.Compared(
        steps=max((len(model.parameters) for model in models if drift.is_comparable(model)), default=0),
        batches=max((len(model.batches) for model in models if model.data_ranks[1:]), default=0),
        metrics=tuple(sorted({name for each in logs for name, _ in each.metrics})),
    )
    stops = sorted(each.stopped for each in logs if each.stopped)
    return [compared, *(notes.ComparisonStopped(*stop) for stop in stops[:1])]
