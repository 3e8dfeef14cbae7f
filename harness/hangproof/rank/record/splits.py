"""Record the splitting of a communicator, in which every rank of the parent group waits for the others.

`split_group` does it, and so does `new_group` once the default group has connected. NCCL pairs a group's splits in
their order, apart from its collectives, so they are numbered on their own.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.distributed import distributed_c10d as c10d

from hangproof.model.operations import SPLIT
from hangproof.rank.patching import wrap
from hangproof.rank.record import accelerators
from hangproof.rank.record.calls import GroupState, Pending
from hangproof.rank.record.recorder import Recorder
from hangproof.rank.state import state

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks


@dataclass
class _Split:
    recorder: Recorder
    takes_part: bool
    call: tuple[Pending, GroupState] | None = None

    def begin(self, parent: Any, label: str) -> None:
        recorder = self.recorder
        try:
            name, members = c10d._world.pg_names[parent], c10d._world.pg_group_ranks[parent]
            group_state = recorder.forming_state(f"{name}, split", members, SPLIT, None)
            pending = recorder.called_to_form(group_state, label)
        except Exception as error:
            recorder.give_up(error)
            return
        self.call = (pending, group_state)
        if self.takes_part:
            recorder.waiting(pending)


_expected: dict[int, _Split] = {}  # by the thread that is forming a group


def install() -> None:
    wrap(c10d, "_get_split_source", _choosing_to_split)
    wrap(c10d.ProcessGroup, "split_group", _splitting)


@contextlib.contextmanager
def expected(recorder: Recorder, takes_part: bool) -> Iterator[_Split]:
    """Around code that may split a group. A rank that forms a gloo group only counts the split."""
    split = _expected[threading.get_ident()] = _Split(recorder, takes_part)
    try:
        yield split
    except BaseException:
        if split.call:
            recorder.rejected(*split.call)
        raise
    finally:
        _expected.pop(threading.get_ident(), None)
    if split.call:
        recorder.waited(split.call[0], failed=False)


def _choosing_to_split(original: Callable[..., Any], parent: Any, *args: Any, **kwargs: Any) -> Any:
    """`new_group` asks this whether to split. Without a device, old releases put that off until the first call."""
    source, split = original(parent, *args, **kwargs), _expected.get(threading.get_ident())
    if split and source is not None and _is_connected(parent):
        split.begin(parent, "new_group")
    return source


def _splitting(original: Callable[..., Any], parent: Any, *args: Any, **kwargs: Any) -> Any:
    if state.recorder is None or not _is_connected(parent):
        return original(parent, *args, **kwargs)
    with expected(state.recorder, takes_part=True) as split:
        split.begin(parent, "")
        return original(parent, *args, **kwargs)


def _is_connected(group: Any) -> bool:
    """Whether it has a communicator on a device. When gloo splits a group, only the new members meet."""
    device, backends = group.bound_device_id, accelerators.backends_of(group).values()
    return device is not None and any(accelerators.behind(name, device.type) for name in backends)
