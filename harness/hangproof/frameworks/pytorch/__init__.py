"""torch's own layers above the collectives, and its errors."""

from __future__ import annotations

import re

from hangproof.frameworks.parts import RUN_THE_MODULE, Framework, Hidden, Patterns
from hangproof.model.operations import Raised

_DDP = r"torch/nn/parallel/distributed\.py:"
_BACKWARD = r"torch/autograd/graph\.py:_engine_run_backward$"
_CLOSED = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Socket closed|remote process exited")
_SHARED_DEVICE = re.compile(r"Duplicate GPU detected|Multiple Ranks are using the same GPU")
_WRONG_DEVICE = re.compile(
    r"Expected tensor on \w+:\d+ but found tensor on|Tensor found on device \S+ but backend"
)
_TIMED_OUT = re.compile(
    r"Timed out waiting|Operation timed out|failed to pass monitoredBarrier|wait timeout after|"
    r"Watchdog caught collective operation timeout|Rank \d+ successfully reached monitoredBarrier|"
    r"Timed out after \d+ seconds waiting for clients"
)
_COMMUNICATION = re.compile(r"gloo/|NCCL|Barrier|Operation timed out|keys: |clients joined")

_PATTERNS = Patterns(
    collective_methods=("consolidate_state_dict", "full_tensor", "get_model_state_dict", "get_state_dict"),
    hidden=(
        Hidden(
            _BACKWARD,
            "DDP's backward",
            "DDP reduces gradients during backward, so every rank has to run each backward pass.",
            "run the same backward passes on every rank, or use the plain model (`model.module`) for this one.",
            "decide together whether to skip a batch (all_reduce a flag), or backpropagate a zero loss.",
            "pass find_unused_parameters=True to DDP, if a rank leaves some parameters unused.",
            innermost=True,  # Python code that runs during backward, such as a hook, is not DDP's reducer
        ),
        Hidden(
            _DDP + "_(pre|post)_forward",
            "DDP's forward",
            "A forward pass through DDP broadcasts its buffers, so every rank has to make it.",
            "call the plain model (`model.module`) for work that only some ranks do.",
            "run the same forward passes on every rank.",
        ),
        Hidden(
            _DDP + "__init__",
            "DDP's constructor",
            "DDP's constructor compares and broadcasts the parameters.",
            "build the same model, and wrap it, on every rank.",
        ),
        Hidden(
            r"torch/nn/modules/_functions\.py:(forward|backward)",
            "SyncBatchNorm",
            "SyncBatchNorm exchanges statistics in each training pass.",
            "run the layer on every rank, or put it in eval mode.",
        ),
        Hidden(
            r"torch/distributed/checkpoint/state_dict\.py:",
            "a full state dict",
            "Building or loading a full state dict moves every shard, also when only one rank keeps it.",
            "call it on every rank, and write the result on one.",
        ),
        Hidden(
            r"torch/distributed/checkpoint/",
            "a distributed checkpoint",
            "torch.distributed.checkpoint plans and finishes with collectives.",
            "save and load on every rank. Give async_save a gloo group of its own.",
        ),
        Hidden(
            r"torch/distributed/(_composable/)?fsdp/",
            "FSDP",
            "FSDP gathers parameters in forward and scatters gradients in backward.",
            "run the same modules, in the same order, on every rank.",
            RUN_THE_MODULE,
        ),
        Hidden(
            r"torch/distributed/optim/zero_redundancy_optimizer\.py:consolidate_state_dict",
            "consolidate_state_dict",
            "consolidate_state_dict has each rank send its shard, also when only one rank saves the result.",
            "call it on every rank, and then state_dict() on the one that saves.",
        ),
        Hidden(
            r"torch/distributed/_?tensor/",
            "DTensor",
            "Redistributing a DTensor, as full_tensor() does, is a collective.",
            "do it on every rank of the mesh, and use the result on one.",
        ),
    ),
    step_loops=("ignite/engine/",),
    same_labels=(r"/_fsdp_param_group\.py:",),
    module_gathers=(r"/_fsdp_param_group\.py:unshard",),
    reductions=(_BACKWARD,),
    stand_ins=(r"torch/distributed/algorithms/join\.py:__exit__",),
)


def is_lost_peer(raised: Raised) -> bool:
    return bool(_CLOSED.search(raised.message) and _COMMUNICATION.search(raised.message))


def is_shared_device(raised: Raised) -> bool:
    return bool(_SHARED_DEVICE.search(raised.message))


def is_wrong_device(raised: Raised) -> bool:
    """Whether a group that is bound to one device refused a tensor on another."""
    return bool(_WRONG_DEVICE.search(raised.message))


def is_symptom(raised: Raised) -> bool:
    """Whether the exception only says that a peer went away or did not come."""
    timed_out = _TIMED_OUT.search(raised.message) and _COMMUNICATION.search(raised.message)
    return is_lost_peer(raised) or bool(timed_out)


def _install_recording() -> None:
    from hangproof.frameworks.pytorch import recording

    recording.install()


def _install_fault_points() -> None:
    from hangproof.frameworks.pytorch import fault_points

    fault_points.install()


def _install_comparing() -> None:
    from hangproof.frameworks.pytorch import comparing

    comparing.install()


FRAMEWORK = Framework(_PATTERNS, _install_recording, _install_fault_points, _install_comparing)
