"""What is known about particular frameworks. The rules of the judge know none by name."""

from __future__ import annotations

import re
from typing import NamedTuple

from hangproof.model.frames import Frame, Stack
from hangproof.model.history import Raised


class Hidden(NamedTuple):
    """A framework call that makes a collective without looking like one."""

    name: str
    explanation: str
    fix: str
    fix_if_skipped: str = ""


_SAME_METRICS = "log the same names, in the same order, on every rank."
_SYNC_MONITOR = "log the monitored metric on every rank, with sync_dist=True."
_BACKWARD = Hidden(
    "DDP's backward",
    "DDP reduces gradients during backward, so every rank has to run each backward pass.",
    "run the same backward passes on every rank, or use the plain model (`model.module`) for this one.",
    "decide together whether to skip a batch (all_reduce a flag), or backpropagate a zero loss. If a rank "
    "leaves some parameters unused, pass find_unused_parameters=True.",
)
_FORWARD = Hidden(
    "DDP's forward",
    "A forward pass through DDP broadcasts its buffers, so every rank has to make it.",
    "call the plain model (`model.module`) for work that only some ranks do.",
    "run the same forward passes on every rank.",
)
_LIGHTNING = r"lightning(/pytorch)?/"

# The first entry that matches the `path:function` of a library frame names the call.
_HIDDEN: list[tuple[str, Hidden]] = [
    (
        _LIGHTNING + r"trainer/connectors/logger_connector/result\.py:.*",
        Hidden(
            "self.log(sync_dist=True)",
            "Synced metrics are reduced one by one, and paired by their order, not by their names.",
            _SAME_METRICS,
        ),
    ),
    (
        _LIGHTNING + r"callbacks/model_checkpoint\.py:.*",
        Hidden(
            "ModelCheckpoint",
            "ModelCheckpoint makes collectives that depend on the monitored value, so the ranks have to agree on it.",
            _SYNC_MONITOR,
        ),
    ),
    (
        _LIGHTNING + r"trainer/trainer\.py:log_dir",
        Hidden(
            "Trainer.log_dir",
            "Trainer.log_dir broadcasts, so every rank has to read it.",
            "read it before the branch, on every rank.",
        ),
    ),
    (
        _LIGHTNING + r"trainer/trainer\.py:save_checkpoint",
        Hidden(
            "Trainer.save_checkpoint",
            "Trainer.save_checkpoint ends with a barrier, so every rank has to call it.",
            "call it on every rank (only rank 0 writes), and base any condition on synced values.",
        ),
    ),
    (
        _LIGHTNING + r"trainer/trainer\.py:estimated_stepping_batches",
        Hidden(
            "Trainer.estimated_stepping_batches",
            "Trainer.estimated_stepping_batches sets the data up with collectives.",
            "read it before the branch, on every rank.",
        ),
    ),
    (
        _LIGHTNING + r"callbacks/early_stopping\.py:.*",
        Hidden(
            "EarlyStopping",
            "EarlyStopping reduces its decision, but only on ranks that have the monitored metric.",
            _SYNC_MONITOR,
        ),
    ),
    (
        _LIGHTNING + r"core/module\.py:all_gather",
        Hidden(
            "self.all_gather",
            "self.all_gather needs a value from every rank, also when only one uses the result.",
            "call it before the branch, on every rank, with tensors of one shape.",
        ),
    ),
    (
        _LIGHTNING + r"loops/training_epoch_loop\.py:_broadcast_sigterm_tensor",
        Hidden(
            "Lightning's SIGTERM check",
            "Lightning broadcasts a flag before each training batch.",
            "give every rank the same number of batches, and set trainer.should_stop on all ranks or none.",
        ),
    ),
    (
        r"torchmetrics/metric\.py:(sync|_sync_dist)",
        Hidden(
            "Metric.compute",
            "Metric.compute gathers the metric's state, so every rank has to call it.",
            "call it on every rank, or build the metric with sync_on_compute=False.",
        ),
    ),
    (r"torch/autograd/graph\.py:_engine_run_backward$", _BACKWARD),
    (r"torch/nn/parallel/distributed\.py:_(pre|post)_forward", _FORWARD),
    (
        r"torch/nn/parallel/distributed\.py:__init__",
        Hidden(
            "DDP's constructor",
            "DDP's constructor compares and broadcasts the parameters.",
            "build the same model, and wrap it, on every rank.",
        ),
    ),
    (
        r"torch/nn/modules/_functions\.py:(forward|backward)",
        Hidden(
            "SyncBatchNorm",
            "SyncBatchNorm exchanges statistics in each training pass.",
            "run the layer on every rank, or put it in eval mode.",
        ),
    ),
    (
        r"torch/distributed/checkpoint/.*",
        Hidden(
            "a distributed checkpoint",
            "torch.distributed.checkpoint plans and finishes with collectives.",
            "save and load on every rank. Give async_save a gloo group of its own.",
        ),
    ),
    (
        r"torch/distributed/(_composable/)?fsdp/.*",
        Hidden(
            "FSDP",
            "FSDP gathers parameters in forward and scatters gradients in backward.",
            "run the same modules, in the same order, on every rank.",
        ),
    ),
    (
        r"torch/distributed/_?tensor/.*",
        Hidden(
            "DTensor",
            "Redistributing a DTensor, as full_tensor() does, is a collective.",
            "do it before the branch, on every rank of the mesh.",
        ),
    ),
]
_ENTRY_POINT = re.compile(_LIGHTNING + r"trainer/trainer\.py:(fit|validate|test|predict)$")
_RANK_ZERO_ONLY = re.compile(r"/rank_zero\.py:wrapped_fn|accelerate/.*:_inner$")
_STEP_LOOP = re.compile(_LIGHTNING + r"loops/|transformers/trainer\.py|ignite/engine/")
_STANDS_IN = re.compile(r"torch/distributed/algorithms/join\.py:__exit__")
_CLOSED = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Socket closed|remote process exited")
_TIMED_OUT = re.compile(
    r"Timed out waiting|Operation timed out|failed to pass monitoredBarrier|wait timeout after|"
    r"Watchdog caught collective operation timeout|Rank \d+ successfully reached monitoredBarrier"
)
_COMMUNICATION = re.compile(r"gloo/|NCCL|Barrier|Operation timed out|keys: ")


def _path(frame: Frame) -> str:
    return f"{frame.file}:{frame.function}"


def hidden_call(stack: Stack) -> Hidden | None:
    """The framework call, below the user's innermost frame, that hides this collective."""
    last_user = max((i for i, frame in enumerate(stack) if not frame.library), default=-1)
    paths = [_path(frame) for frame in stack[last_user + 1 :]]
    for pattern, hidden in _HIDDEN:
        # Python code that runs during backward, such as a hook, is not DDP's reducer.
        if any(re.search(pattern, path) for path in (paths[-1:] if hidden is _BACKWARD else paths)):
            return hidden
    return None


def entry_point(stack: Stack, depth: int) -> Hidden | None:
    """The Trainer method that the user's frames at or below `depth` call."""
    below = next((frame for frame in stack[depth:] if frame.library), None)
    match = _ENTRY_POINT.search(_path(below)) if below else None
    if not match:
        return None
    return Hidden(
        f"Trainer.{match[2]}",
        f"Trainer.{match[2]} runs on all of the Trainer's ranks together.",
        "call it on every rank. To use one device, destroy the process group and build a new Trainer.",
    )


def own_doing(stack: Stack) -> str:
    """The name of a call that a framework made by itself, not at a line of the user's."""
    last_user = max((i for i, frame in enumerate(stack) if not frame.library), default=None)
    entry, hidden = entry_point(stack, last_user or 0), hidden_call(stack)
    if entry is None and last_user is not None:
        return ""
    return hidden.name if hidden else entry.name if entry else ""


def runs_on_one_rank(frame: Frame) -> bool:
    return bool(frame.library and _RANK_ZERO_ONLY.search(_path(frame)))


def loops_over_steps(frame: Frame) -> bool:
    """Whether a loop in this frame may be one over batches or epochs."""
    return not frame.library or bool(_STEP_LOOP.search(frame.file))


def stands_in(stack: Stack) -> bool:
    """Whether the call only shadows the calls of ranks that still have work, as under `DDP.join()`."""
    return any(frame.library and _STANDS_IN.search(_path(frame)) for frame in stack)


def is_lost_peer(raised: Raised) -> bool:
    return bool(_CLOSED.search(raised.message) and _COMMUNICATION.search(raised.message))


def is_symptom(raised: Raised) -> bool:
    """Whether the exception only says that a peer went away or did not come."""
    timed_out = _TIMED_OUT.search(raised.message) and _COMMUNICATION.search(raised.message)
    return is_lost_peer(raised) or bool(timed_out)
