"""Record what an optimizer does to a model that DDP replicates: steps with no reduction, learning rates, and
parameters that DDP does not know. This is always on, and reads no tensor. comparing.py adds the checksums.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Reducer
from torch.nn.parallel import DistributedDataParallel

from hangproof.rank.patching import hide_from_dynamo, wrap
from hangproof.rank.record.models import Model, Trainee, guarded, is_sampled
from hangproof.rank.record.recorder import Recorder
from hangproof.rank.state import state

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks

_RATES_PER_DOUBLING = 8
_MOST_READINGS = 2000  # of one model's rates. A job may make a new optimizer for every step
_MOST_RATES = 32  # parameter groups of one optimizer


def install() -> None:
    hide_from_dynamo(_will_reduce, callees=True)
    wrap(DistributedDataParallel, "_ddp_init_helper", _wrapped)
    wrap(Reducer, "prepare_for_backward", _will_reduce)


def _wrapped(original: Callable[..., Any], ddp: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(ddp, *args, **kwargs)
    _add_model(ddp)
    return result


@guarded
def _add_model(recorder: Recorder, ddp: Any) -> None:
    ranks = dist.get_process_group_ranks(ddp.process_group)
    if len(ranks) < 2:
        return
    known = {
        name: parameter
        for name, parameter in ddp.module.named_parameters()
        if parameter.requires_grad and name not in ddp.parameters_to_ignore
    }
    recorder.models.add(ddp, "DDP", known, ranks, ranks)


def _will_reduce(original: Callable[..., Any], reducer: Any, *args: Any, **kwargs: Any) -> Any:
    if state.recorder:
        state.recorder.models.reductions[id(reducer)] += 1
    return original(reducer, *args, **kwargs)


@guarded
def after_step(recorder: Recorder, optimizer: Any) -> None:
    trainee = recorder.models.trained_by(optimizer)
    trainee.steps += 1
    is_due = is_sampled(trainee.steps, _RATES_PER_DOUBLING)
    if is_due and trainee.steps > 1:
        trainee = recorder.models.trained_by(optimizer, afresh=True)
    if trainee.steps == 1 and not trainee.models:
        recorder.models.note_other_optimizer()
    for model in trainee.models:
        if (owner := model.owner()) is None:
            continue
        model.steps += 1
        if model.steps == 1:
            recorder.define("model trained", model=model.id, site=recorder.sites.at(sys._getframe()))
        if model.wrapper == "DDP":
            _note_style(recorder, model, owner)
            _check_reduction(recorder, optimizer, trainee, model, owner)
        if is_due and not model.is_uneven and model.readings < _MOST_READINGS:
            model.readings += 1
            rates = dict(_rates(optimizer, model))
            recorder.define("rates", model=model.id, nth=model.steps, step=recorder.steps, rates=rates)
    if is_due:
        _find_unknown_parameters(recorder, optimizer, trainee)


def _note_style(recorder: Recorder, model: Model, ddp: Any) -> None:
    """Under `join()` and torch's local SGD, replicas are meant to differ."""
    if not model.is_uneven and ddp._join_config.enable:
        model.is_uneven = True
        recorder.define("model style", model=model.id, style="join")
    hooks = getattr(ddp, "_comm_hooks", ()) if model.steps == 1 else ()
    if hooks and any(getattr(hook, "__name__", "") == "post_localSGD_hook" for hook, _ in hooks):
        recorder.define("model style", model=model.id, style="local SGD")


def _check_reduction(recorder: Recorder, optimizer: Any, trainee: Trainee, model: Model, ddp: Any) -> None:
    reductions = recorder.models.reductions[id(ddp.reducer)]
    is_reduced, trainee.reductions[model.id] = reductions != trainee.reductions.get(model.id, 0), reductions
    if is_reduced or model.has_unreduced_step or getattr(ddp, "_use_python_reducer", False):
        return
    # torch.distributed.checkpoint steps with zeros and a rate of 0, to make the optimizer's state.
    groups = [group for group in optimizer.param_groups if _rate(group) != 0]
    if any(id(each) in model.names and each.grad is not None for group in groups for each in group["params"]):
        model.has_unreduced_step = True
        model.is_bypassed = bool(ddp.require_forward_param_sync)  # a forward under no_sync would clear it
        site = recorder.sites.at(sys._getframe())
        recorder.define(
            "unreduced", model=model.id, step=recorder.steps, site=site, under_no_sync=not model.is_bypassed
        )


def _rate(group: dict[str, Any]) -> float | None:
    """None for a rate that is a tensor, as reading it would wait for its device."""
    rate = group.get("lr")
    return float(rate) if isinstance(rate, (int, float)) else None


def _rates(optimizer: Any, model: Model) -> Iterator[tuple[str, float]]:
    """Each group's learning rate, under the name of its first parameter."""
    for group in optimizer.param_groups[:_MOST_RATES]:
        name = next((model.names[id(each)] for each in group["params"] if id(each) in model.names), None)
        if name and (rate := _rate(group)) is not None:
            yield name, rate


def _find_unknown_parameters(recorder: Recorder, optimizer: Any, trainee: Trainee) -> None:
    """Those that the optimizer trains, and that were frozen or absent when DDP wrapped the model."""
    models = list(recorder.models.living())
    unknown = {
        id(each): each
        for group in optimizer.param_groups
        for each in group["params"]
        if each.grad is not None
        and not hasattr(each, "placements")  # a DTensor's gradient is reduced by its own mesh
        and not any(id(each) in model.names or id(each) in model.others for model, _ in models)
    }
    for model, ddp in models if unknown else ():
        if model.wrapper != "DDP":
            continue
        for name, each in ddp.module.named_parameters():
            if unknown.pop(id(each), None) is None:
                continue
            model.others.add(id(each))
            if name not in ddp.parameters_to_ignore:
                model.names[id(each)] = name
                _note_unknown(recorder, model, name, each)
    beside = next((model for model in trainee.models if model.wrapper == "DDP"), None)
    if beside and unknown and all(model.wrapper == "DDP" for model, _ in models):
        beside.others.update(unknown)
        _note_unknown(recorder, beside, "", next(iter(unknown.values())))


def _note_unknown(recorder: Recorder, model: Model, name: str, parameter: Any) -> None:
    shape = list(parameter.shape)
    recorder.define("unknown parameter", model=model.id, name=name, shape=shape, step=recorder.steps)
