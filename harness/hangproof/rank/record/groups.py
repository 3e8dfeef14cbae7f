"""Name process groups the same way on every rank, and record their forming."""

from __future__ import annotations

import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from hangproof.ledger import records
from hangproof.model.operations import QUEUEING_BACKENDS, Group
from hangproof.rank.patching import wrap
from hangproof.rank.record import accelerators, async_calls, rendezvous
from hangproof.rank.record.calls import GroupState, Pending
from hangproof.rank.record.recorder import Recorder
from hangproof.rank.state import state

_DEFAULT_TIMEOUT_MS = 30 * 60 * 1000
_TIMEOUT_SETTERS = (
    ("ProcessGroup", "set_timeout"),
    ("Backend", "set_timeout"),
    ("ProcessGroupGloo", "_set_default_timeout"),
    ("ProcessGroupNCCL", "_set_default_timeout"),
)


def state_of(recorder: Recorder, group: Any, device: str) -> GroupState | None:
    """The state of a ProcessGroup's backend for this device. None for one that moves no data, such as a fake one."""
    known = recorder.groups.by_id.get(id(group))
    if known is None or known[0]() is not group:
        known = recorder.groups.by_id[id(group)] = (weakref.ref(group), {})
    by_device = known[1]
    if device not in by_device:
        backend, timeout_ms = _backend_of(group, device)
        same = next((other for other in by_device.values() if other and other.group.backend == backend), None)
        if backend == "fake" or same:
            by_device[device] = same
        else:
            by_device[device] = recorder.add_group(_identify(recorder, group, backend), timeout_ms)
    return by_device[device]


def _identify(recorder: Recorder, group: Any, backend: str) -> Group:
    groups = recorder.groups
    name = str(c10d._world.pg_names.get(group, ""))
    members = groups.members(c10d._world.pg_group_ranks.get(group, ()))
    if forming := groups.forming.get((name, members)):
        return Group(name, members, forming.next_sequence, backend)
    groups.incarnations[name, members, backend] += 1
    return Group(name, members, groups.incarnations[name, members, backend], backend)


def install(on_default_group: Callable[[], None]) -> None:
    """Patch the forming of groups. `on_default_group` is called each time that a default one has formed."""
    signature = inspect.signature(c10d._new_process_group_helper)

    def forming(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        is_default = not given["global_ranks_in_group"]
        recorder = state.recorder
        if recorder is None or given["backend"] == "fake":
            return original(*args, **kwargs)
        try:
            # A rank outside the group only counts it. NCCL connects later, unless it is given a device.
            is_member = given["group_rank"] is not None
            backends = c10d.BackendConfig(given["backend"]).get_device_backend_map().values()
            device = _bound_device(backends, given.get("device_id")) if is_member else None
            connects = is_member and ("gloo" in backends or device is not None)
            if is_default:
                _check_identity(recorder, given["group_rank"], given["group_size"])
            members = given["global_ranks_in_group"] or range(given["group_size"])
            group_state = _forming_state(
                recorder, given["group_name"], members, is_default, given.get("timeout")
            )
            pending = _record_forming(recorder, group_state)
            recorder.groups.address = ""
            if device is not None:
                async_calls.note_device(recorder, pending, device)
        except Exception as error:
            recorder.give_up(error)
            return original(*args, **kwargs)
        if connects:
            recorder.waiting(pending)
        try:
            result = original(*args, **kwargs)
        except BaseException:
            recorder.rejected(pending, group_state)
            raise
        recorder.waited(pending, failed=False)
        if is_default:
            _note_formed(recorder, result[0])
            on_default_group()
        return result

    wrap(c10d, "_new_process_group_helper", forming)
    wrap(c10d, "_process_group_name", _naming)
    wrap(c10d, "rendezvous", _rendezvous)
    wrap(c10d.ProcessGroup, "abort", _aborting)
    for class_name, method in _TIMEOUT_SETTERS:
        wrap(getattr(torch._C._distributed_c10d, class_name, None), method, _setting_timeout)


def _aborting(original: Callable[..., Any], group: Any) -> Any:
    """Record that the rank gives up on the group's calls, so that peers need not make them."""
    __tracebackhide__ = True
    if recorder := state.recorder:
        try:
            aborted = GroupState(_identify(recorder, group, ""), 0)
            recorder.note(records.ABORTED, recorder.operation(aborted, "abort"))
        except Exception as error:
            recorder.give_up(error)
    return original(group)


def _setting_timeout(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Read every group's timeout again, as a backend does not know whose it is."""
    __tracebackhide__ = True
    result = original(*args, **kwargs)
    if recorder := state.recorder:
        for reference, by_device in list(recorder.groups.by_id.values()):
            for device, group_state in by_device.items():
                if group_state and (group := reference()) is not None:
                    group_state.set_timeout(_backend_of(group, device)[1])
        if state.call_cache:
            state.call_cache.forget()
    return result


def _bound_device(backends: Iterable[str], device_id: Any) -> str | None:
    """The device on which a group connects as it is formed, if it does."""
    for accelerator in filter(None, map(accelerators.BY_BACKEND.get, backends)):
        if (device := accelerator.bound(device_id)) is not None:
            return async_calls.device_name(accelerator, device)
    return None


def _naming(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    name = original(*args, **kwargs)
    if state.recorder:
        state.recorder.groups.next_name = name
    return name


def _rendezvous(
    original: Callable[..., Any], url: str, rank: int = -1, world_size: int = -1, **kwargs: Any
) -> Any:
    """Record the wait for the store as the forming of the group, whose sequence number it then gives back."""
    __tracebackhide__ = True
    stores, recorder = original(url, rank, world_size, **kwargs), state.recorder
    identity = rendezvous.identity(url, rank, world_size)
    if recorder is None or identity is None or identity != state.identity:
        return stores
    try:
        groups = recorder.groups
        groups.alone_as, groups.address = None, rendezvous.address(url)
        group_state = _forming_state(
            recorder, groups.next_name, range(identity[1]), True, kwargs.get("timeout")
        )
        pending = _record_forming(recorder, group_state)
    except Exception as error:
        recorder.give_up(error)
        return stores
    recorder.waiting(pending)
    try:
        return itertools.chain([next(stores)], stores)
    finally:
        recorder.rejected(pending, group_state)


def _record_forming(recorder: Recorder, group_state: GroupState) -> Pending:
    thread = recorder.thread
    before, thread.label = thread.label, recorder.groups.address
    try:
        return recorder.called(group_state, group_state.operations[()], 0, sys._getframe())
    finally:
        thread.label = before


def _check_identity(recorder: Recorder, rank: int, size: int) -> None:
    identity = state.identity
    recorder.groups.alone_as = identity[0] if identity and size == 1 else None
    if size != 1 and (rank, size) != identity:
        reason = f"a group was joined as rank {rank} of {size}, which is not what the environment says"
        recorder.writer.define("gap", reason=reason)


def _forming_state(
    recorder: Recorder, name: str, ranks: Any, is_default: bool, timeout: object
) -> GroupState:
    groups = recorder.groups
    name, members = str(name), groups.members(ranks)
    if (name, members) not in groups.forming:
        group_state = groups.forming[name, members] = recorder.add_group(Group(name, members, 0, ""), 0)
        group_state.next_sequence = groups.formed_earlier.get((name, members), 0)
        group_state.operations[()] = recorder.operation(
            group_state, "init_process_group" if is_default else "new_group"
        )
    group_state = groups.forming[name, members]
    group_state.timeout_ms = milliseconds(timeout) or _DEFAULT_TIMEOUT_MS
    return group_state


def _note_formed(recorder: Recorder, group: Any) -> None:
    try:
        backends = {_backend_of(group, device.type)[0] for device in group._device_types} or {group.name()}
        recorder.writer.define("formed", backends=sorted(backends))
    except Exception as error:
        recorder.give_up(error)


def milliseconds(timeout: object) -> int:
    return max(int(timeout.total_seconds() * 1000), 0) if isinstance(timeout, timedelta) else 0


def _backend_of(group: Any, device: str) -> tuple[str, int]:
    """The name of the group's backend for this device, and its timeout in milliseconds."""
    try:
        backend = group._get_backend(torch.device(device))
    except RuntimeError:  # the call will be rejected, or the group is written in Python
        return str(group.name()).lower(), _DEFAULT_TIMEOUT_MS
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL
    timeout = getattr(getattr(backend, "options", None), "_timeout", None)
    asked = str(c10d._world.pg_backend_config.get(group, "")).split(",")
    queues = next((name for name in QUEUEING_BACKENDS if f"{device}:{name}" in asked), None)
    return queues or str(backend.name()).lower(), milliseconds(timeout) or _DEFAULT_TIMEOUT_MS
