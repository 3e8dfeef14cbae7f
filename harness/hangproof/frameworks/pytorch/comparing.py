"""`--compare-ranks`: record checksums of parameters, which should be equal, and of batches, which should not.

Parameters are read as an optimizer step begins. By then the job has done whatever it does to bring them together.
"""

from __future__ import annotations

import atexit
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hangproof.frameworks.pytorch import bypass, loaders, sharded
from hangproof.frameworks.pytorch.recording import is_inside_a_step
from hangproof.rank.patching import hide_from_dynamo, wrap
from hangproof.rank.record import checksums
from hangproof.rank.record.models import Model, guarded, is_sampled, spacing
from hangproof.rank.record.recorder import Recorder

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks

_PER_DOUBLING = 512  # so every one of the first 1,024 steps is compared
_PARAMETERS, _ELEMENTS = 8, 4096  # in one step, and of each
_ROWS, _ROW_ELEMENTS, _INPUTS = 64, 256, 32  # of a batch; of each row of each input; tensors in a batch
_SHORT_JOB = 4  # steps. Its last one matters, and no further step would show it

_copies = checksums.Copies()


def install() -> None:
    hide_from_dynamo(_before_step, _after_step, callees=True)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    wrap(DistributedDataParallel, "_pre_forward", _ddp_forward)
    sharded.install(note_batch)
    loaders.install()
    atexit.register(guarded(lambda _: _copies.finish_arrived()))


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and not is_inside_a_step():
        bypass.stop_looking()
        _note_parameters(optimizer, False)


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and not is_inside_a_step():
        _note_parameters(optimizer, True)


@guarded
def _note_parameters(recorder: Recorder, optimizer: Any, is_right_after: bool) -> None:
    for model in recorder.models.trained_by(optimizer).models:
        if (module := model.module) is None or model.is_uneven or not model.has_replicas:
            continue
        if model.steps <= _SHORT_JOB if is_right_after else is_sampled(model.steps, _PER_DOUBLING):
            _sum_parameters(recorder, model, module, is_right_after)
        if is_right_after and model.is_bypassed:
            model.is_bypassed = False
            bypass.look_for_call(module, model.id)


def _sum_parameters(recorder: Recorder, model: Model, module: Any, is_right_after: bool) -> None:
    """Those whose turn it is. Replicas that have drifted stay apart, so a later turn still shows it."""
    names = list(model.names.values())
    start = model.steps // spacing(model.steps, _PER_DOUBLING) * _PARAMETERS % len(names)
    tensors = dict(_parameters(module, (names[start:] + names[:start])[:_PARAMETERS]))
    samples = [checksums.sample(each.reshape(1, -1), _ELEMENTS) for each in tensors.values()]
    numbers = [recorder.models.number_of(name) for name in tensors]
    facts = {"model": model.id, "nth": model.steps, "step": recorder.steps, "right_after": is_right_after}

    def write() -> None:
        sums = checksums.as_text([checksums.of_rows([each])[0] for each in samples])
        recorder.models.define_checksums("parameters", **facts, names=numbers, sums=sums)

    if samples:
        _copies.when_done(list(tensors.values()), write)


def _parameters(module: Any, names: list[str]) -> Iterator[tuple[str, torch.Tensor]]:
    for name in names:
        try:
            tensor = checksums.plain(attrgetter(name)(module))
        except AttributeError:  # the job has taken it out
            continue
        if tensor is not None and tensor.numel():
            yield name, tensor


def _ddp_forward(original: Callable[..., Any], ddp: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and not ddp._join_config.enable:
        note_batch(ddp, (args, kwargs))
    return original(ddp, *args, **kwargs)


@guarded
def note_batch(recorder: Recorder, owner: Any, inputs: object) -> None:
    """Record the inputs of a training pass through a wrapped model, sample by sample."""
    model = recorder.models.by_owner.get(owner)
    if model is None or model.is_uneven or not (model.module.training and torch.is_grad_enabled()):
        return
    model.forwards += 1
    if not is_sampled(model.forwards, _PER_DOUBLING):
        return
    leaves = list(_leaves(inputs))
    texts = [each for each in leaves if isinstance(each, str)]
    found = [checksums.plain(each) for each in leaves if not isinstance(each, str)]
    tensors = [each for each in found if each is not None and each.numel()]
    if not tensors or len(tensors) > _INPUTS or any(each is None for each in found):
        return  # what cannot be read may be just what differs
    size = max(tensors, key=torch.Tensor.numel).shape[:1]
    by_sample = [each for each in tensors if size and each.shape[:1] == size]
    rows = [
        checksums.sample(each[:_ROWS].reshape(min(*size, _ROWS), -1), _ROW_ELEMENTS) for each in by_sample
    ]
    rest = [
        checksums.sample(each.reshape(1, -1), _ROW_ELEMENTS)
        for each in tensors
        if not size or each.shape[:1] != size
    ]
    site, epoch = loaders.latest(recorder) or (recorder.sites.at(sys._getframe()), 0)
    facts = {"model": model.id, "nth": model.forwards, "step": recorder.steps, "site": site, "epoch": epoch}

    def write() -> None:
        seed = zlib.crc32(repr((texts, [checksums.of_rows([each]) for each in rest])).encode())
        sums = checksums.of_rows(rows, seed) if rows else [seed]
        recorder.models.define_checksums("batch", **facts, sums=checksums.as_text(sums))

    _copies.when_done(tensors, write)


def _leaves(value: object) -> Iterator[object]:
    """All but plain numbers, such as a batch's index, which is the same on every rank whatever the data."""
    if isinstance(value, (Mapping, list, tuple)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(each)
    elif value is not None and not isinstance(value, (int, float)):
        yield value
