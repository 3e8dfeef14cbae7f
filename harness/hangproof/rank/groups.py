"""Name process groups the same way on every rank, and record their forming."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from hangproof.model.operations import Group
from hangproof.rank import recorder as recording
from hangproof.rank.patching import wrap
from hangproof.rank.recorder import Channel, Recorder

_DEFAULT_TIMEOUT_MS = 30 * 60 * 1000


class Groups:
    """The channels of the process groups that this process uses. It keeps no group alive."""

    def __init__(self) -> None:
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


groups = Groups()


def install() -> None:
    signature = inspect.signature(c10d._new_process_group_helper)

    def forming(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        is_default = not given["global_ranks_in_group"]
        recorder = recording.active
        if recorder is None or given["backend"] == "fake":
            return original(*args, **kwargs)
        try:
            # NCCL connects later, and a rank outside the group only counts it.
            connects = given["group_rank"] is not None and "gloo" in str(c10d.BackendConfig(given["backend"]))
            channel = _forming_channel(recorder, given, is_default)
            pending = recorder.called(channel, channel.operations[()], 0, sys._getframe())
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
        return result

    wrap(c10d, "_new_process_group_helper", forming)


def _forming_channel(recorder: Recorder, given: dict[str, Any], is_default: bool) -> Channel:
    if is_default:
        rank, size, seat = given["group_rank"], given["group_size"], recording.seat
        groups.alone_as = seat[0] if seat and size == 1 else None
        if size != 1 and (rank, size) != seat:
            reason = f"it joined a group as rank {rank} of {size}, not with the rank that it was started with"
            recorder.writer.define("gap", reason=reason)
    name = str(given["group_name"])
    members = groups.members(given["global_ranks_in_group"] or range(given["group_size"]))
    if (name, members) not in groups.forming:
        channel = groups.forming[name, members] = recorder.channel(Group(name, members, 0, ""), 0)
        channel.operations[()] = recorder.operation(
            channel, "init_process_group" if is_default else "new_group"
        )
    channel = groups.forming[name, members]
    channel.timeout_ms = milliseconds(given.get("timeout")) or _DEFAULT_TIMEOUT_MS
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
    return str(backend.name()).lower(), milliseconds(timeout) or _DEFAULT_TIMEOUT_MS
