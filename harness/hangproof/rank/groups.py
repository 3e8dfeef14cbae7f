"""Name process groups the same way on every rank, and record their forming."""

from __future__ import annotations

import inspect
import itertools
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed import distributed_c10d as c10d

from hangproof.faults import VARIABLE as FAULTS
from hangproof.model.operations import QUEUEING_BACKENDS, Group
from hangproof.rank import accelerators, queueing, rendezvous
from hangproof.rank import recorder as recording
from hangproof.rank.patching import wrap
from hangproof.rank.recorder import Channel, Recorder

if TYPE_CHECKING:
    from hangproof.rank.recorder import Pending

_DEFAULT_TIMEOUT_MS = 30 * 60 * 1000


class Groups:
    """The channels of one ledger's process groups. It keeps no group alive."""

    def __init__(self) -> None:
        self.next_name = "0"
        self.address = ""  # where the default group that is being formed meets
        self.forming: dict[tuple[str, tuple[int, ...]], Channel] = {}
        self._known: dict[int, tuple[weakref.ref[Any], dict[str, Channel | None]]] = {}
        self._incarnations: Counter[tuple[str, tuple[int, ...], str]] = Counter()
        self.alone_as: int | None = None  # this rank, while its default group has one member

    def channel(self, recorder: Recorder, group: Any, device: str) -> Channel | None:
        """None for groups that move no data, such as fake ones."""
        known = self._known.get(id(group))
        if known is None or known[0]() is not group:
            known = self._known[id(group)] = (weakref.ref(group), {})
        channels = known[1]
        if device not in channels:
            backend, timeout_ms = _backend_of(group, device)
            same = next((c for c in channels.values() if c and c.group.backend == backend), None)
            if backend == "fake" or same:
                channels[device] = same
            else:
                name, members = _name_of(group), self.members(c10d._world.pg_group_ranks.get(group, ()))
                forming = self.forming.get((name, members))
                if forming:
                    incarnation = forming.taken
                else:
                    self._incarnations[name, members, backend] += 1
                    incarnation = self._incarnations[name, members, backend]
                channels[device] = recorder.channel(Group(name, members, incarnation, backend), timeout_ms)
        return channels[device]

    def members(self, ranks: Any) -> tuple[int, ...]:
        return tuple(ranks) if self.alone_as is None else (self.alone_as,)


def groups_of(recorder: Recorder) -> Groups:
    groups: Groups = recorder.memory.get(Groups) or recorder.memory.setdefault(Groups, Groups())
    return groups


def install() -> None:
    signature = inspect.signature(c10d._new_process_group_helper)

    def forming(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        is_default = not given["global_ranks_in_group"]
        recorder = recording.active
        if recorder is None or given["backend"] == "fake":
            return original(*args, **kwargs)
        try:
            # A rank outside the group only counts it. NCCL connects later, unless it is given a device.
            is_member = given["group_rank"] is not None
            backends = c10d.BackendConfig(given["backend"]).get_device_backend_map().values()
            device = _bound_device(backends, given.get("device_id")) if is_member else None
            connects = is_member and ("gloo" in backends or device is not None)
            if is_default:
                _take_seat(recorder, given["group_rank"], given["group_size"])
            members = given["global_ranks_in_group"] or range(given["group_size"])
            channel = _forming_channel(
                recorder, given["group_name"], members, is_default, given.get("timeout")
            )
            pending = _call(recorder, channel)
            groups_of(recorder).address = ""
            if device is not None:
                queueing.place(recorder, pending, device)
        except Exception as error:
            recording.give_up(error)
            return original(*args, **kwargs)
        if connects:
            recorder.waiting(pending)
        try:
            result = original(*args, **kwargs)
        except BaseException:
            recorder.rejected(pending, channel)
            raise
        recorder.waited(pending, failed=False)
        if is_default:
            _note_formed(recorder, result[0])
            if os.environ.get(FAULTS) and recording.seat:
                from hangproof.rank import faults

                faults.arm(recording.seat[0], recording.attempt)
        return result

    wrap(c10d, "_new_process_group_helper", forming)
    wrap(c10d, "_process_group_name", _naming)
    wrap(c10d, "rendezvous", _meeting)


def _bound_device(backends: Iterable[str], device_id: Any) -> str | None:
    for accelerator in filter(None, map(accelerators.BY_BACKEND.get, backends)):
        if (device := accelerator.bound(device_id)) is not None:
            return queueing.identity(accelerator, device)
    return None


def _naming(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    name = original(*args, **kwargs)
    if recording.active:
        groups_of(recording.active).next_name = name
    return name


def _meeting(
    original: Callable[..., Any], url: str, rank: int = -1, world_size: int = -1, **kwargs: Any
) -> Any:
    """A rank first waits for the store. It holds the group's slot meanwhile, and then takes it again."""
    __tracebackhide__ = True
    stores, recorder = original(url, rank, world_size, **kwargs), recording.active
    seat = rendezvous.seat(url, rank, world_size)
    if recorder is None or seat is None or seat != recording.seat:
        return stores
    try:
        groups = groups_of(recorder)
        groups.alone_as, groups.address = None, rendezvous.address(url)
        channel = _forming_channel(recorder, groups.next_name, range(seat[1]), True, kwargs.get("timeout"))
        pending = _call(recorder, channel)
    except Exception as error:
        recording.give_up(error)
        return stores
    recorder.waiting(pending)
    try:
        return itertools.chain([next(stores)], stores)
    finally:
        recorder.rejected(pending, channel)


def _call(recorder: Recorder, channel: Channel) -> Pending:
    thread = recorder.thread
    before, thread.label = thread.label, groups_of(recorder).address
    try:
        return recorder.called(channel, channel.operations[()], 0, sys._getframe())
    finally:
        thread.label = before


def _take_seat(recorder: Recorder, rank: int, size: int) -> None:
    seat = recording.seat
    groups_of(recorder).alone_as = seat[0] if seat and size == 1 else None
    if size != 1 and (rank, size) != seat:
        reason = f"a group was joined as rank {rank} of {size}, which is not what the environment says"
        recorder.writer.define("gap", reason=reason)


def _forming_channel(recorder: Recorder, name: str, ranks: Any, is_default: bool, timeout: object) -> Channel:
    groups = groups_of(recorder)
    name, members = str(name), groups.members(ranks)
    if (name, members) not in groups.forming:
        channel = groups.forming[name, members] = recorder.channel(Group(name, members, 0, ""), 0)
        channel.operations[()] = recorder.operation(
            channel, "init_process_group" if is_default else "new_group"
        )
    channel = groups.forming[name, members]
    channel.timeout_ms = milliseconds(timeout) or _DEFAULT_TIMEOUT_MS
    return channel


def _note_formed(recorder: Recorder, group: Any) -> None:
    try:
        backends = {_backend_of(group, device.type)[0] for device in group._device_types} or {group.name()}
        recorder.writer.define("formed", backends=sorted(backends))
    except Exception as error:
        recording.give_up(error)


def milliseconds(timeout: object) -> int:
    return max(int(timeout.total_seconds() * 1000), 0) if isinstance(timeout, timedelta) else 0


def _name_of(group: Any) -> str:
    return str(c10d._world.pg_names.get(group, ""))


def _backend_of(group: Any, device: str) -> tuple[str, int]:
    try:
        backend = group._get_backend(torch.device(device))
    except RuntimeError:  # the call will be rejected, or the group is written in Python
        return str(group.name()).lower(), _DEFAULT_TIMEOUT_MS
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL
    timeout = getattr(getattr(backend, "options", None), "_timeout", None)
    asked = str(c10d._world.pg_backend_config.get(group, "")).split(",")
    queues = next((name for name in QUEUEING_BACKENDS if f"{device}:{name}" in asked), None)
    return queues or str(backend.name()).lower(), milliseconds(timeout) or _DEFAULT_TIMEOUT_MS
