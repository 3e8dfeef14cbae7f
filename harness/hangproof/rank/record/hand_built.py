"""Record the building of a group by hand, as in `ProcessGroupGloo(store, rank, size)`, which torch keeps no list of."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from hangproof.model.operations import HAND_BUILT, Group
from hangproof.rank.patching import wrap
from hangproof.rank.record import accelerators, async_calls, backend_calls, members
from hangproof.rank.record.calls import DEFAULT_TIMEOUT_MS, GroupState, HandBuilt
from hangproof.rank.record.groups import add_group
from hangproof.rank.record.members import Member, Members
from hangproof.rank.record.recorder import Recorder
from hangproof.rank.state import state

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks


def install() -> None:
    for backend_class in members.backend_classes():
        wrap(backend_class, "__init__", _building)
        backend_calls.install(backend_class)
    wrap(c10d.ProcessGroup, "_register_backend", _registering)


def _building(original: Callable[..., None], backend: Any, *args: Any, **kwargs: Any) -> None:
    recorder, identity = state.recorder, state.identity
    if recorder is None or identity is None or (building := members.by_hand(args, kwargs)) is None:
        return original(backend, *args, **kwargs)
    op = next(name for name in members.BACKENDS if isinstance(backend, getattr(c10d, name, ())))
    groups, name, (rank, world_size) = recorder.groups, members.BACKENDS[op], identity
    # A group of the job's size is most likely the whole job, though it may be with processes outside it.
    likely = tuple(range(world_size)) if building.size == world_size else ()
    has_only_these = bool(likely) and not c10d.is_initialized()
    is_the_job = has_only_these and not groups.built and recorder.thread.number == 0
    try:
        last = [*args, *kwargs.values()][3:]  # the options, or a timeout
        timeout = getattr(last[0], "_timeout", last[0]) if last else None
        forming = recorder.forming_state(HAND_BUILT + name, likely, op, timeout)
        pending = recorder.called_to_form(forming, "")
    except Exception as error:
        recorder.give_up(error)
        return original(backend, *args, **kwargs)
    if is_the_job:
        recorder.waiting(pending)
    else:
        async_calls.note_host_wait(recorder, pending)
    job = os.path.dirname(recorder.writer.stem) if state.was_launched_as_rank else groups.job
    entry = members.SignIn(building, Member(job, rank, groups.built + 1))
    try:
        original(backend, *args, **kwargs)
    except BaseException:
        entry.withdraw()
        recorder.rejected(pending, forming)
        raise
    groups.built += 1
    found = entry.read(may_assume=is_the_job or (has_only_these and state.was_launched_as_rank))
    if likely and found and len(found.ranks) != world_size:
        recorder.rejected(pending, forming)  # the other ranks need not make this call
    else:
        recorder.waited(pending, failed=False)
    try:
        group_state = _add_group(recorder, name, found or Members())
        groups.hand_built[id(backend)] = HandBuilt(weakref.ref(backend), group_state, found is None)
        recorder.writer.define("formed", backends=[name])
    except Exception as error:
        recorder.give_up(error)


def _add_group(recorder: Recorder, backend: str, found: Members) -> GroupState:
    key = (f"{HAND_BUILT}{found.number}", found.ranks, backend)
    recorder.groups.incarnations[key] += 1
    accelerator = accelerators.behind(backend, "cuda")
    group = Group(key[0], found.ranks, recorder.groups.incarnations[key], backend, accelerator is not None)
    return add_group(recorder, group, DEFAULT_TIMEOUT_MS, accelerator)


def _registering(original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    """A ProcessGroup may be put around the backend, as DDP needs. Calls on either are numbered together."""
    result = original(group, *args, **kwargs)
    if recorder := state.recorder:
        values = [*args, *kwargs.values()]
        device = next((value.type for value in values if isinstance(value, torch.device)), "cpu")
        for backend in values:
            if group_state := backend_calls.state_of(recorder, backend):
                recorder.groups.by_device(group)[device] = group_state
    return result
