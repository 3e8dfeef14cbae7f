"""The collectives of a job that passed, by where they come from, and how two releases differ in them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable
from pathlib import Path

from hangproof import frameworks
from hangproof.model.frames import Frame
from hangproof.model.history import Call, History
from hangproof.model.operations import FORMING_OPS, STORE_WAIT
from hangproof.model.upgrades import CallSource, Change, Period, Profile
from hangproof.runs.loading import read_histories

_INSTALLED = "-packages/"
# Frames that only pass a collective on. The line that matters is the one that asked for it.
_PLUMBING = re.compile(
    r"/torch/distributed/(distributed_c10d|c10d_logger)\.py:|/torch/(_ops|_dynamo/eval_frame|utils/_contextlib)\.py:"
    r"|/(strategies/\w+|plugins/training_type/\w+|utilities/distributed)\.py:\w*(broadcast|barrier|reduce|gather|sync)"
)


def profile(run_dir: Path) -> Profile | None:
    """Where a run's collectives come from, each as the rank that calls it most saw it. None if there are gaps."""
    histories = read_histories(run_dir)
    logs = [(history, log) for history in histories for log in history.ranks.values()]
    if not logs or any(log.gap or log.absent for _, log in logs):
        return None
    found: dict[Hashable, CallSource] = {}
    for rank in sorted({log.rank for _, log in logs}):
        calls = [call for _, log in logs if log.rank == rank for call in log.calls]
        calls = [call for call in calls if call.op not in FORMING_OPS and call.op != STORE_WAIT]
        for source in _sources(calls, histories[0]):
            if _place(source) not in found or source.calls > found[_place(source)].calls:
                found[_place(source)] = source
    cut = any(log.wrapped or len(log.calls) == log.calls.maxlen for _, log in logs)
    # Where only the end of a long job is known, counts say nothing.
    return [source._replace(calls=0 if cut else source.calls)._asdict() for source in found.values()]


def changes(before: Profile | None, after: Profile | None) -> list[Change]:
    """The collectives that were added, removed or repeated. None are found if either profile is unknown."""
    if before is None or after is None:
        return []
    old, new = ([CallSource(**source) for source in sources] for sources in (before, after))
    pairs: list[tuple[CallSource, CallSource]] = []
    for key in (_place, _timing):
        for source in list(new):
            if earlier := next((other for other in old if key(other) == key(source)), None):
                pairs.append((earlier, source))
                old.remove(earlier)
                new.remove(source)
    found = [Change("added", source) for source in new] + [Change("removed", source) for source in old]
    for earlier, source in pairs:
        if source.calls and earlier.calls and source.calls != earlier.calls:
            found.append(Change("repeated", source, earlier.calls))
    return found


def _place(source: CallSource) -> Hashable:
    """Identifies a source without its line, as lines move from release to release."""
    return (source.op, source.function, source.feature, source.label, source.reached_from)


def _timing(source: CallSource) -> Hashable:
    """Identifies a source by when it is called, as releases also rename and move functions."""
    when = source.steps_hash if source.calls else (source.times, source.period)
    return (source.op, source.label, source.reached_from, source.calls, when)


def _sources(calls: list[Call], history: History) -> list[CallSource]:
    described: dict[Hashable, CallSource] = {}
    groups: dict[Hashable, tuple[CallSource, list[Call]]] = {}
    for call in calls:
        key = (call.op, id(call.site))
        source = described[key] = described.get(key) or _describe(call, history)
        groups.setdefault(_place(source), (source, []))[1].append(call)
    steps, epochs = {call.step for call in calls}, {call.epoch for call in calls if call.epoch >= 0}
    batches = sum(call.forwards for call in calls)
    sources = []
    for source, own in groups.values():
        times, period = _frequency(own, steps, epochs, batches)
        steps_hash = hash(tuple(call.step for call in own))
        sources.append(source._replace(calls=len(own), times=times, period=period, steps_hash=steps_hash))
    return sources


def _describe(call: Call, history: History) -> CallSource:
    stack = call.site.stack
    # Any installed package may be the one that varies, so none of them counts as the user's code here.
    own = [f for f in (*stack, *call.site.origin) if not f.library and _INSTALLED not in f.file]
    user = own[-1] if own else None
    asking = (f for f in reversed(stack) if not f.library or not _PLUMBING.search(f"{f.file}:{f.function}"))
    frame = next(asking, Frame("", 0, ""))
    hidden = frameworks.hidden_call(stack)
    _, installed, file = frame.file.rpartition(_INSTALLED)
    return CallSource(
        op=call.op,
        feature=hidden.name if hidden else "",
        label=call.site.label,
        library=file.partition("/")[0].removesuffix(".py") if installed else frame.library,
        file=file,
        line=frame.line,
        function=frame.function,
        text=(history.sources.text(frame.file, frame.line) or "").strip()[:200],
        reached_from=f"{user.file}:{user.line}" if user else "",
    )


def _frequency(calls: list[Call], steps: set[int], epochs: set[int], batches: int) -> tuple[int, Period]:
    """How many of these calls come in each batch, step or epoch; or else in the whole job."""
    by_step, by_epoch = Counter(call.step for call in calls), Counter(call.epoch for call in calls)
    # Calls that follow the last step, or come before the first, make one count more than there were steps.
    if len(by_step) > 1 and len(by_step) >= len(steps) - 1:
        each = by_step.most_common(1)[0][1]
        if len(calls) == batches or (each == 1 and batches <= len(calls) + 1):
            return 1, "batch"
        return each, "step"
    if len(epochs) > 1 and by_epoch.keys() == epochs and len(set(by_epoch.values())) == 1:
        return len(calls) // len(epochs), "epoch"
    return len(calls), "job"
