"""Under `--compare-ranks`: find the ranks that FSDP feeds with different data, and those that hold the same shard."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from hangproof.frameworks.pytorch.recording import when_fsdp2_imports
from hangproof.rank.patching import when_imported, wrap
from hangproof.rank.record.models import guarded
from hangproof.rank.record.recorder import Recorder

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks


def install(note_batch: Callable[[Any, object], None]) -> None:
    """`note_batch` gets the root module and its inputs, in each forward pass."""

    def patch(owner: Any, add_model: Callable[[Any, Any], None]) -> None:
        def forward(original: Callable[..., Any], own: Any, module: Any, args: Any, kwargs: Any) -> Any:
            result = original(own, module, args, kwargs)
            if own._is_root and not torch.compiler.is_compiling():
                add_model(own, module)
                note_batch(module, (args, kwargs))
            return result

        wrap(owner, "_root_pre_forward", forward)

    when_fsdp2_imports("_fsdp_state", lambda module: patch(getattr(module, "FSDPState", None), _add_fsdp2))
    when_imported(
        "torch.distributed.fsdp.fully_sharded_data_parallel", lambda module: patch(module, _add_fsdp1)
    )


@guarded
def _add_fsdp2(recorder: Recorder, root: Any, module: Any) -> None:
    if module in recorder.models.by_owner:
        return
    groups = [group for each in root._state_ctx.all_states for group in _parameter_groups(each)]
    if not groups:
        return
    # Some layers, such as experts, may have a mesh of their own.
    replicas = _ranks_of(getattr(groups[0].mesh_info, "replicate_process_group", None))
    parameters = {
        each._param_fqn: each.sharded_param
        for group in groups
        if _ranks_of(getattr(group.mesh_info, "replicate_process_group", None)) == replicas
        for each in group.fsdp_params
        if each.sharded_param.requires_grad
    }
    recorder.models.add(
        module, "FSDP", parameters, replicas, groups[0].mesh_info.mesh.mesh.flatten().tolist()
    )


def _parameter_groups(own: Any) -> list[Any]:
    groups = own._fsdp_param_groups if hasattr(own, "_fsdp_param_groups") else [own._fsdp_param_group]
    return [group for group in groups if group]


@guarded
def _add_fsdp1(recorder: Recorder, root: Any, module: Any) -> None:
    if module in recorder.models.by_owner:
        return
    # It knows no group of all the ranks under hybrid sharding. Those with the same shard have other data too.
    replicas = _ranks_of(getattr(root, "_inter_node_pg", None))
    parameters = {name: each for name, each in module.named_parameters() if each.requires_grad}
    data_ranks = replicas if len(replicas) > 1 else _ranks_of(root.process_group)
    recorder.models.add(module, "FSDP", parameters, replicas, data_ranks)


def _ranks_of(group: Any) -> list[int]:
    return dist.get_process_group_ranks(group) if group else [dist.get_rank()]
