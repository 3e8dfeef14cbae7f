"""Name process groups the same way on every rank, and record their forming."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed import distributed_c10d as c10d

from hangproof.model.operations import HAND_BUILT, Group
from hangproof.rank.patching import wrap
from hangproof.rank.record import accelerators, async_calls, rendezvous, splits
from hangproof.rank.record.calls import DEFAULT_TIMEOUT_MS, GroupState, milliseconds
from hangproof.rank.record.recorder import Recorder
from hangproof.rank.state import state

_TIMEOUT_SETTERS = (
    ("ProcessGroup", "set_timeout"),
    ("Backend", "set_timeout"),
    ("ProcessGroupGloo", "_set_default_timeout"),
    ("ProcessGroupNCCL", "_set_default_timeout"),
)


class _Backend(NamedTuple):
    name: str
    timeout_ms: int
    accelerator: accelerators.Accelerator | None = None


def state_of(recorder: Recorder, group: Any, device: str) -> GroupState | None:
    """The state of a ProcessGroup's backend for this device. None for one that moves no data, such as a fake one."""
    by_device = recorder.groups.by_device(group)
    if device not in by_device:
        backend, timeout_ms, accelerator = _backend_of(group, device)
        same = next((other for other in by_device.values() if other and other.group.backend == backend), None)
        if backend == "fake" or same:
            by_device[device] = same
        else:
            named = _identify(recorder, group, backend)._replace(is_on_device=accelerator is not None)
            by_device[device] = add_group(recorder, named, timeout_ms, accelerator)
    return by_device[device]


def add_group(
    recorder: Recorder, group: Group, timeout_ms: int, accelerator: accelerators.Accelerator | None
) -> GroupState:
    added = recorder.add_group(group, timeout_ms)
    added.queues, added.accelerator = accelerator is not None, accelerator
    added.has_blocking_wait = added.queues and accelerators.is_waiting_on_the_host()
    return added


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
            backends = c10d.BackendConfig(given["backend"]).get_device_backend_map()
            accelerator = _accelerator_of(backends) if is_member else None
            bound = accelerator.bound(given.get("device_id")) if accelerator else None
            connects = is_member and ("gloo" in backends.values() or bound is not None)
            if is_default:
                _check_identity(recorder, given["group_rank"], given["group_size"])
            members = given["global_ranks_in_group"] or range(given["group_size"])
            op = "init_process_group" if is_default else "new_group"
            group_state = recorder.forming_state(given["group_name"], members, op, given.get("timeout"))
            pending = recorder.called_to_form(group_state, recorder.groups.address)
            recorder.groups.address = ""
            if accelerator and bound is not None:
                async_calls.note_device(recorder, pending, async_calls.device_name(accelerator, bound))
            elif (
                accelerator and is_default and not connects
            ):  # it may pick a device, and connect all the same
                async_calls.note_device(recorder, pending, "")
        except Exception as error:
            recorder.give_up(error)
            return original(*args, **kwargs)
        if connects:
            recorder.waiting(pending)
        try:
            with splits.expected(recorder, takes_part=not is_member or accelerator is not None):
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
    splits.install()
    for class_name, method in _TIMEOUT_SETTERS:
        wrap(getattr(torch._C._distributed_c10d, class_name, None), method, _setting_timeout)


def _aborting(original: Callable[..., Any], group: Any) -> Any:
    __tracebackhide__ = True
    if recorder := state.recorder:
        try:
            used = [each.group for each in recorder.groups.by_device(group).values() if each]
            built = [each for each in used if each.name.startswith(HAND_BUILT)]
            for aborted in built or [_identify(recorder, group, "")]:
                recorder.aborted(aborted)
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
                    group_state.set_timeout(_backend_of(group, device).timeout_ms)
        if state.call_cache:
            state.call_cache.forget()
    return result


def _accelerator_of(backends: Mapping[str, str]) -> accelerators.Accelerator | None:
    """`backends` is by the type of device."""
    return next(filter(None, (accelerators.behind(name, device) for device, name in backends.items())), None)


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
        group_state = recorder.forming_state(
            groups.next_name, range(identity[1]), "init_process_group", kwargs.get("timeout")
        )
        pending = recorder.called_to_form(group_state, recorder.groups.address)
    except Exception as error:
        recorder.give_up(error)
        return stores
    recorder.waiting(pending)
    try:
        return itertools.chain([next(stores)], stores)
    finally:
        recorder.rejected(pending, group_state)


def _check_identity(recorder: Recorder, rank: int, size: int) -> None:
    identity = state.identity
    recorder.groups.alone_as = identity[0] if identity and size == 1 else None
    if size != 1 and (rank, size) != identity:
        reason = f"a group was joined as rank {rank} of {size}, which is not what the environment says"
        recorder.writer.define("gap", reason=reason)


def _note_formed(recorder: Recorder, group: Any) -> None:
    try:
        backends = {_backend_of(group, device.type).name for device in group._device_types} or {group.name()}
        recorder.writer.define("formed", backends=sorted(backends))
    except Exception as error:
        recorder.give_up(error)


def _backend_of(group: Any, device: str) -> _Backend:
    """The group's backend for this type of device."""
    served = [each.type for each in group._device_types]
    if not served:  # the group is written in Python
        return _Backend(str(group.name()).lower(), DEFAULT_TIMEOUT_MS)
    device = device if device in served else served[0]  # or else the call is about to be rejected
    backend = group._get_backend(torch.device(device))
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL
    timeout_ms = (
        milliseconds(getattr(getattr(backend, "options", None), "_timeout", None)) or DEFAULT_TIMEOUT_MS
    )
    asked = accelerators.backends_of(group).get(device, "")
    own = str(backend.name()).lower()
    # The job's name for it comes first: "nccl" may be made by a class that has another.
    for name in (asked, own):
        if own != "gloo" and (accelerator := accelerators.behind(name, device)):
            return _Backend(name, timeout_ms, accelerator)
    return _Backend(own, timeout_ms)
