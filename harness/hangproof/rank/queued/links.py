"""Move a communicator's data, over gloo. Calls that do not match never end, and nobody is told."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ProcessGroup, ProcessGroupGloo

from hangproof.rank.queued.device import DEVICE, hang


class PointToPoint(NamedTuple):
    is_send: bool
    tensor: torch.Tensor
    peer: int


class Communicator:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        """Blocks until every member has come."""
        self._gloo: Any = ProcessGroupGloo(store, rank, size, timeout)
        self._group: Any = ProcessGroup(store, rank, size)
        self._group._register_backend(torch.device("cuda"), ProcessGroup.BackendType.GLOO, self._gloo)
        with torch._C._DisableTorchDispatch():
            devices = self._exchange(DEVICE.index)
        if devices.count(DEVICE.index) > 1:
            first, second, *_ = (member for member, index in enumerate(devices) if index == DEVICE.index)
            raise dist.DistBackendError(
                f"Duplicate GPU detected : rank {first} and rank {second} both on device {DEVICE.index}"
            )
        self._gloo.set_timeout(timedelta(days=1))

    def collective(self, signature: str, run: Callable[[Any], Any]) -> None:
        """`run` makes the call on the group that it is given."""
        with self._transfer():
            if len(set(self._exchange(zlib.crc32(signature.encode())))) > 1:
                hang()
            run(self._group)

    def point_to_point(self, batch: list[PointToPoint]) -> None:
        with self._transfer():
            sizes = [call._replace(tensor=torch.tensor([call.tensor.nbytes])) for call in batch]
            self._move(sizes)
            if any(int(size.tensor) != own.tensor.nbytes for size, own in zip(sizes, batch, strict=True)):
                hang()
            self._move(batch)

    @contextlib.contextmanager
    def _transfer(self) -> Iterator[None]:
        if not DEVICE.links_work:
            hang()
        try:
            yield
        except RuntimeError as error:
            if "gloo/transport" not in str(error):
                raise
            hang()  # a peer has gone
        DEVICE.has_communicated = True

    def _move(self, batch: list[PointToPoint]) -> None:
        works = [(self._gloo.send if m.is_send else self._gloo.recv)([m.tensor], m.peer, 0) for m in batch]
        for work in works:
            work.wait(timedelta(days=1))

    def _exchange(self, number: int) -> list[int]:
        numbers = [torch.zeros(1, dtype=torch.int64) for _ in range(self._gloo.size())]
        self._gloo.allgather([numbers], [torch.tensor([number])]).wait()
        return [int(number) for number in numbers]
