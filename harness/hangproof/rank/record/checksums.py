"""Checksums of tensors, for `--compare-ranks`. The host never waits for a device, and no value is kept."""

from __future__ import annotations

import ctypes
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

_MOST_WAITING = 64


def plain(tensor: Any) -> torch.Tensor | None:
    """This rank's part of a tensor, if its bytes can be read without side effects."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return None
    if tensor.device.type not in ("cpu", "cuda") or tensor.is_nested or tensor.is_quantized:
        return None
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return None
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    if tensor.numel() and not tensor.untyped_storage().nbytes():  # FSDP frees a parameter's so
        return None
    detached: torch.Tensor = tensor.detach()
    return detached


def sample(rows: torch.Tensor, most: int) -> torch.Tensor:
    """Start to copy at most so many evenly spaced elements of each row to the host."""
    # An odd stride does not stay in the same columns of a matrix whose width is a power of two.
    spaced = rows[:, :: -(-rows.shape[1] // most) | 1]
    return spaced.contiguous().to("cpu", non_blocking=True, copy=True)


def of_rows(samples: Sequence[torch.Tensor], seed: int = 0) -> list[int]:
    """One checksum for each row, over all these samples. They have equally many rows."""
    sums = [seed] * len(samples[0])
    for each in samples:
        width = each.shape[1] * each.element_size()
        data = ctypes.string_at(each.data_ptr(), width * len(sums))
        sums = [zlib.crc32(data[row * width : (row + 1) * width], so_far) for row, so_far in enumerate(sums)]
    return sums


def as_text(sums: Sequence[int]) -> str:
    return "".join(f"{each:08x}" for each in sums)


class Copies:
    """Work that has to wait until samples have arrived from their devices."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[list[Any], Callable[[], None]]] = deque(maxlen=_MOST_WAITING)

    def when_done(self, tensors: Sequence[torch.Tensor], work: Callable[[], None]) -> None:
        """`tensors` are those that have just been sampled."""
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        self._waiting.append(([torch.cuda.current_stream(each).record_event() for each in devices], work))
        self.finish_arrived()

    def finish_arrived(self) -> None:
        while self._waiting and all(event.query() for event in self._waiting[0][0]):
            self._waiting.popleft()[1]()
