"""What the recorder asks of the device behind a backend that queues its calls. Nothing here waits for it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Protocol

import torch


class Accelerator(Protocol):
    def bound(self, device_id: torch.device | None) -> torch.device | None:
        """The device on which a group connects as it is formed. None if it connects in its first call."""

    def identify(self, device: torch.device) -> str:
        """The same for two ranks only if they cannot both use it."""

    def is_capturing(self) -> bool:
        """Whether a call made now goes into a graph, to run later."""

    def mark(self, device: torch.device) -> Callable[[], bool]:
        """A question for another thread: has the device done all that is queued now?"""

    def has_finished_a_call(self) -> bool | None:
        """None if that is not known."""


class Cuda:
    def bound(self, device_id: torch.device | None) -> torch.device | None:
        return device_id

    def identify(self, device: torch.device) -> str:
        index = torch.cuda.current_device() if device.index is None else device.index
        uuid = getattr(torch.cuda.get_device_properties(index), "uuid", None)
        if uuid is None:  # older releases do not show it; this may go with the last of them
            return ""
        host = os.environ.get("NCCL_HOSTID")  # NCCL lets ranks share a GPU if these differ
        return f"GPU-{uuid}{f' on {host}' if host else ''}"

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def mark(self, device: torch.device) -> Callable[[], bool]:
        stream, event = torch.cuda.current_stream(device), torch.cuda.Event()
        event.record(stream)

        def is_reached() -> bool:
            torch.cuda.set_device(stream.device)  # or this thread would take memory on device 0
            return bool(event.query())

        return is_reached

    def has_finished_a_call(self) -> bool | None:
        # The watchdog keeps these counters, so reading them makes no CUDA call.
        dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None)
        return any_finished(dump(includeCollectives=False)) if dump else None


def any_finished(flight_record: bytes) -> bool | None:
    groups = json.loads(flight_record).get("pg_status", {}).values()
    return any(int(group["last_completed_collective"]) >= 0 for group in groups) if groups else None


BY_BACKEND: dict[str, Accelerator] = {"nccl": Cuda()}
