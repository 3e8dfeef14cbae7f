"""The words for ranks that disagree without hanging."""

from __future__ import annotations

from hangproof.model import causes, notes, signs
from hangproof.model.replicas import Ranks
from hangproof.model.wording import count_of, join_words, name_ranks
from hangproof.report.phrases import Words, line_of

_MOST_NAMED = 3


def drifted(found: causes.Drifted) -> Words:
    when = f"after optimizer step {found.step}" if found.step else "before the first optimizer step"
    if found.equal_at is not None and found.equal_at < found.step - 1:
        when += f" (it was equal after step {found.equal_at}, and was not compared in between)"
    summary = f"the parameter {found.parameter!r} differs between {_between(found.sets)} {when}"
    if found.sign:
        what, fix, _ = describe_sign(found.sign)
        return Words(summary, fix, f"{what[0].upper()}{what[1:]}.")
    if not found.step:
        return Words(
            summary,
            "load or initialize the weights before wrapping the model, or do the same on every rank.",
            "DDP makes the weights equal once, as it wraps the model. Under FSDP, nothing does.",
        )
    return Words(
        summary,
        "look for what changes a gradient, a weight or the optimizer's state on some ranks only, or by each "
        "rank's own data or random numbers.",
        "Only gradients are averaged. The replicas stay equal only if every rank then makes the same update.",
    )


def repeated_data(found: causes.RepeatedData) -> Words:
    if found.is_same_order:
        what = f"the same batches: {found.shared} of {found.compared} that were compared"
    else:
        what = f"the same samples in another order: {found.shared} of {found.compared} in the first epoch"
    return Words(
        f"{name_ranks(found.ranks)} train on {what}, from optimizer step {found.step + 1} on",
        "give each rank its own shard, with a DistributedSampler, or pass the rank and world size to your own.",
        "Data-parallel ranks that read the same data only repeat each other's work.",
    )


def unsynced_metric(found: causes.UnsyncedMetric) -> Words:
    return Words(
        f"the metric {found.name!r}, which {found.callback} monitors, differs between {_between(found.sets)} "
        f"after optimizer step {found.step}",
        "log it with sync_dist=True.",
        "Each rank judges by its own shard of the data, so the job may keep the wrong checkpoint, or stop early.",
    )


def describe_sign(sign: signs.Sign) -> Words:
    match sign:
        case signs.NoReduction(ranks, step, True):
            return Words(
                f"{name_ranks(ranks)} made optimizer step {step} with gradients that were computed under no_sync",
                "run the last forward and backward pass before each step outside no_sync.",
            )
        case signs.NoReduction(ranks, step):
            return Words(
                f"{name_ranks(ranks)} made optimizer step {step} with gradients that DDP had not reduced",
                "compute the loss by calling the DDP wrapper, not `model.module` or one of its methods.",
            )
        case signs.StepApart(behind, call, ahead, later_call):
            return Words(
                f"the gradients of optimizer step {call.step + 1} on {name_ranks(behind)} were averaged with those "
                f"of step {later_call.step + 1} on {name_ranks(ahead)}",
                "make the same backward passes and optimizer steps on every rank: decide together whether to skip one.",
            )
        case signs.UnknownToDDP(parameters):
            names = [
                repr(each.name) if each.name else f"a parameter of shape {list(each.shape)}"
                for each in parameters
            ]
            more = [f"{len(names) - _MOST_NAMED} more"] if names[_MOST_NAMED:] else []
            return Words(
                f"the optimizer trains {join_words(names[:_MOST_NAMED] + more)}, which DDP does not know and so "
                "does not reduce",
                "add or unfreeze parameters before wrapping the model, or wrap it again.",
            )
        case signs.DifferentRates(rates, step):
            each = [f"{rate:.12g} on {name_ranks(ranks)}" for ranks, rate in rates[:_MOST_NAMED]]
            return Words(
                f"in optimizer step {step}, the learning rate was {join_words(each)}",
                "step the scheduler on every rank, and reduce any metric that it reads.",
            )


def warning(sign: signs.Sign) -> str:
    what, fix, _ = describe_sign(sign)
    line = line_of(sign.stack)
    return f"{what}{line and f' ({line})'}. If the ranks' weights should be equal, {fix.removesuffix('.')}"


def compared(note: notes.Compared) -> str:
    parts = [
        f"parameters at {count_of(note.steps, 'step')}" if note.steps else "",
        f"{note.batches} {'batch' if note.batches == 1 else 'batches'}" if note.batches else "",
        *(f"the metric {name!r}" for name in note.metrics),
    ]
    if not any(parts):
        return "--compare-ranks compared nothing: it looks at models that DDP or FSDP trains, and at monitored metrics"
    return f"--compare-ranks compared {join_words(list(filter(None, parts)))}"


def _between(sets: tuple[Ranks, ...]) -> str:
    if sets[2:]:
        return name_ranks(sorted(rank for each in sets for rank in each))
    return " and ".join(map(name_ranks, sets))
