"""How a release changed a job's collectives, in words."""

from __future__ import annotations

from hangproof.model.upgrades import CallSource, Change


def describe(change: Change) -> str:
    """What follows the release's name, as in "adds a broadcast on every batch, from ..."."""
    source = change.source
    article = "an" if source.op.startswith("a") else "a"
    match change.kind:
        case "added":
            return f"adds {article} {source.op} {how_often(source)}, from {_where(source)}"
        case "removed":
            return f"drops {article} {source.op} that came {how_often(source)}, from {_where(source)}"
        case "repeated":
            counts = f"{_times(source.calls)}, not {_times(change.calls_before)}"
            return f"makes the {source.op} from {_where(source)} {counts}"


def how_often(source: CallSource) -> str:
    match source.period:
        case "batch" | "step":
            every = f"on every {source.period}"
            return every if source.times == 1 else f"{_times(source.times)} {every}"
        case "epoch":
            return f"{_times(source.times)} in every epoch"
        case "job":
            return _times(source.times)


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


def _where(source: CallSource) -> str:
    place = f"{source.file}:{source.line} in {source.function}"
    about = ", ".join(filter(None, [source.feature, source.label and repr(source.label)]))
    return f"{place} ({about})" if about else place
