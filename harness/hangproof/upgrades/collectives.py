"""The collectives of a job that passed, by where they come from, and how two releases differ in them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from hangproof import frameworks
from hangproof.model.frames import Frame
from hangproof.model.history import Call, History
from hangproof.model.operations import FORMING_OPS, STORE_WAIT

_INSTALLED = "-packages/"
# Frames that only pass a collective on. The line that matters is the one that asked for it.
_PLUMBING = re.compile(
    r"/torch/distributed/(distributed_c10d|c10d_logger)\.py:|/torch/(_ops|_dynamo/eval_frame|utils/_contextlib)\.py:"
    r"|/(strategies/\w+|plugins/training_type/\w+|utilities/distributed)\.py:\w*(broadcast|barrier|reduce|gather|sync)"
)


class Source(NamedTuple):
    """All of one rank's calls that come from one place."""

    op: str
    calls: int
    often: str  # as a phrase
    moments: int  # the same for calls that come at the same steps
    name: str  # of the framework's feature, if it is a known one
    label: str
    library: str  # empty if the user's code makes the call itself
    file: str
    line: int
    function: str
    text: str
    reached_from: str  # the user's line

    @property
    def place(self) -> tuple[str, ...]:
        """Lines move from release to release."""
        return (self.op, self.function, self.name, self.label, self.reached_from)


class Change(NamedTuple):
    kind: str  # "added", "removed" or "repeated"
    source: Source
    sentence: str


def profile(histories: Sequence[History]) -> list[dict[str, Any]] | None:
    """None if the record has gaps. A source is taken from the rank that calls it most."""
    logs = [(history, log) for history in histories for log in history.ranks.values()]
    if not logs or any(log.gap or log.absent for _, log in logs):
        return None
    found: dict[Hashable, Source] = {}
    for rank in sorted({log.rank for _, log in logs}):
        calls = [call for _, log in logs if log.rank == rank for call in log.calls]
        calls = [call for call in calls if call.op not in FORMING_OPS and call.op != STORE_WAIT]
        for source in _sources(calls, histories[0]):
            if source.place not in found or source.calls > found[source.place].calls:
                found[source.place] = source
    cut = any(log.wrapped or len(log.calls) == log.calls.maxlen for _, log in logs)
    # Where only the end of a long job is known, counts say nothing.
    return [source._replace(calls=0 if cut else source.calls)._asdict() for source in found.values()]


def changes(before: Sequence[dict[str, Any]], after: Sequence[dict[str, Any]]) -> list[Change]:
    old, new = ([Source(**source) for source in sources] for sources in (before, after))
    pairs: list[tuple[Source, Source]] = []
    # Releases also rename and move functions. The same calls at the same moments are no change.
    likenesses: list[Callable[[Source], Hashable]] = [
        lambda s: s.place,
        lambda s: (s.op, s.label, s.reached_from, s.calls, s.moments if s.calls else s.often),
    ]
    for likeness in likenesses:
        for source in list(new):
            if twin := next((other for other in old if likeness(other) == likeness(source)), None):
                pairs.append((twin, source))
                old.remove(twin)
                new.remove(source)
    return [
        *(Change("added", s, f"adds {_a(s.op)} {s.often}, from {_where(s)}") for s in new),
        *(Change("removed", s, f"drops {_a(s.op)} that came {s.often}, from {_where(s)}") for s in old),
        *(
            Change(
                "repeated", s, f"makes the {s.op} from {_where(s)} {_times(s.calls)}, not {_times(was.calls)}"
            )
            for was, s in pairs
            if s.calls and was.calls and s.calls != was.calls
        ),
    ]


def _sources(calls: list[Call], history: History) -> list[Source]:
    described: dict[Hashable, Source] = {}
    groups: dict[Hashable, tuple[Source, list[Call]]] = {}
    for call in calls:
        key = (call.op, id(call.site))
        source = described[key] = described.get(key) or _describe(call, history)
        groups.setdefault(source.place, (source, []))[1].append(call)
    steps, epochs = {call.step for call in calls}, {call.epoch for call in calls if call.epoch >= 0}
    batches = sum(call.forwards for call in calls)
    return [
        source._replace(
            calls=len(own),
            often=_how_often(own, steps, epochs, batches),
            moments=hash(tuple(call.step for call in own)),
        )
        for source, own in groups.values()
    ]


def _describe(call: Call, history: History) -> Source:
    stack = call.site.stack
    # Any installed package may be the one that varies, so none of them counts as the user's code here.
    own = [f for f in (*stack, *call.site.origin) if not f.library and _INSTALLED not in f.file]
    user = own[-1] if own else None
    asking = (f for f in reversed(stack) if not f.library or not _PLUMBING.search(f"{f.file}:{f.function}"))
    frame = next(asking, Frame("", 0, ""))
    hidden, (_, installed, file) = frameworks.hidden_call(stack), frame.file.rpartition(_INSTALLED)
    return Source(
        call.op,
        0,
        "",
        0,
        hidden.name if hidden else "",
        call.site.label,
        file.partition("/")[0].removesuffix(".py") if installed else frame.library,
        file,
        frame.line,
        frame.function,
        (history.sources.text(frame.file, frame.line) or "").strip()[:200],
        f"{user.file}:{user.line}" if user else "",
    )


def _how_often(calls: list[Call], steps: set[int], epochs: set[int], batches: int) -> str:
    by_step, by_epoch = Counter(call.step for call in calls), Counter(call.epoch for call in calls)
    # Calls that follow the last step, or come before the first, make one count more than there were steps.
    if len(by_step) > 1 and len(by_step) >= len(steps) - 1:
        each = by_step.most_common(1)[0][1]
        unit = "step" if batches > len(calls) + 1 else "batch"
        return f"on every {unit}" if each == 1 or len(calls) == batches else f"{_times(each)} on every step"
    if len(epochs) > 1 and by_epoch.keys() == epochs and len(set(by_epoch.values())) == 1:
        return f"{_times(len(calls) // len(epochs))} in every epoch"
    return _times(len(calls))


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


def _a(op: str) -> str:
    return f"{'an' if op.startswith('a') else 'a'} {op}"


def _where(source: Source) -> str:
    about = ", ".join(filter(None, [source.name, source.label and repr(source.label)]))
    return f"{source.file}:{source.line} in {source.function}{f' ({about})' if about else ''}"
