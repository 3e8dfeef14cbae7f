"""Which backends queue their calls on a device, and what the recorder asks of that device. Nothing here waits."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


class Accelerator(Protocol):
    def bound(self, device_id: torch.device | None) -> torch.device | None:
        """The device on which a group is known to connect as it is formed."""

    def identify(self, device: torch.device) -> str:
        """The same for two ranks only if they cannot both use it."""

    def is_capturing(self) -> bool:
        """Whether a call made now goes into a graph, to run later."""

    def mark(self, device: torch.device) -> Callable[[], bool]:
        """A question for another thread: has the device done all that is queued now?"""

    def follow(self, work: Any) -> Callable[[], bool]:
        """A question for another thread: has this Work ended? It must not keep the Work alive."""


class Gpu:
    def __init__(self, module: Any) -> None:
        """`module` is `torch.cuda`, or its like for another kind of device."""
        self._module = module

    def bound(self, device_id: torch.device | None) -> torch.device | None:
        return device_id

    def identify(self, device: torch.device) -> str:
        index = self._module.current_device() if device.index is None else device.index
        uuid = getattr(self._module.get_device_properties(index), "uuid", None)
        if uuid is None:  # older releases do not show it; this may go with the last of them
            return ""
        host = os.environ.get("NCCL_HOSTID")  # NCCL lets ranks share a GPU if these differ
        return f"GPU-{uuid}{f' on {host}' if host else ''}"

    def is_capturing(self) -> bool:
        ask = getattr(self._module, "is_current_stream_capturing", None)  # not every kind has graphs
        return bool(ask and ask())

    def mark(self, device: torch.device) -> Callable[[], bool]:
        stream, event = self._module.current_stream(device), self._module.Event()
        event.record(stream)

        def is_reached() -> bool:
            self._module.set_device(stream.device)  # or this thread would take memory on device 0
            return bool(event.query())

        return is_reached

    def follow(self, work: Any) -> Callable[[], bool]:
        # A Work that outlives its group can corrupt memory. This future, which the watchdog sets, cannot.
        result = work.get_future_result()
        return lambda: bool(result.done())


IMITATIONS: dict[str, Accelerator] = {}  # by the name of a test backend


def backends_of(group: Any) -> dict[str, str]:
    """The backend that the job asked for, by the type of device."""
    config = str(c10d._world.pg_backend_config.get(group, ""))  # such as "cpu:gloo,cuda:nccl"
    return dict(pair.partition(":")[::2] for pair in config.split(","))


def behind(backend: str, device_type: str) -> Accelerator | None:
    """The device on which this backend queues its calls. None if the host waits for them, as with gloo.

    torch lists the devices of each backend. One that cannot work on the CPU runs its calls on a stream.
    """
    if backend in IMITATIONS:
        return IMITATIONS[backend]
    serves, module = dist.Backend.backend_capability.get(backend, ()), getattr(torch, device_type, None)
    queues = device_type in serves and "cpu" not in serves and hasattr(module, "current_stream")
    return Gpu(module) if queues else None


def is_waiting_on_the_host() -> bool:
    """Whether TORCH_NCCL_BLOCKING_WAIT, or its like for another library, makes `wait` block."""
    settings = (value for name, value in os.environ.items() if name.endswith("CCL_BLOCKING_WAIT"))
    return any(value.lower() in ("1", "y", "yes", "t", "true") for value in settings)
