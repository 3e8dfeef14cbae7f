"""Stands in for a GPU: streams of work that run behind the host's back, and a host that spins for them."""

from __future__ import annotations

import os
import queue
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NoReturn

import torch

_LAUNCH_QUEUE = 1024  # a host that is further ahead than this has to wait
_WATCHDOG_SECONDS = 0.5  # between looks, and from a timeout to the abort
_BUSY_WORK = bytes(1 << 16)  # large enough that its checksum is taken without the GIL
_storage_of = torch._C.TensorBase.untyped_storage


class DeviceThread(threading.Thread):
    pass


class Task:
    def __init__(self, run: Callable[[], object], after: list[Task], timeout: float | None) -> None:
        self.run: Callable[[], object] | None = run
        self.after = after
        self.done = threading.Event()
        self.is_done = False  # a spinning host reads this, so that its stack stays the same
        self.deadline = None if timeout is None else time.monotonic() + timeout


class Device:
    def __init__(self) -> None:
        self.index = 0
        self.eager = False
        self.links_work = True  # if not, groups connect and no collective ends, as with broken peer-to-peer
        self.synchronisations = 0
        self.has_communicated = False
        self.capture: list[Callable[[], object]] | None = None
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._streams: dict[Hashable, queue.SimpleQueue[Task]] = {}
        self._main: list[Task] = []  # what the main stream's next task has to wait for
        self._last_use: dict[int, Task] = {}  # by storage
        self._unfinished: deque[Task] = deque()
        self._errors: list[Exception] = []

    def compute(self, run: Callable[[], object], tensors: list[torch.Tensor]) -> None:
        self.submit("compute", run, tensors, holds=True)

    def submit(
        self,
        stream: Hashable,
        run: Callable[[], object],
        tensors: list[torch.Tensor],
        holds: bool,
        timeout: float | None = None,
    ) -> Task | None:
        """It starts after what the main stream has so far. If it `holds`, that stream then waits for it."""
        if self.capture is not None:
            self.capture.append(lambda: self.submit(stream, run, tensors, True, timeout))
            return None
        while len(self._unfinished) >= _LAUNCH_QUEUE:
            _spin_for([self._unfinished[0]])
            self._forget_finished()
        with self._lock:
            task = Task(run, [*self._main, *self._tasks_on(tensors)], timeout)
            self._last_use.update(dict.fromkeys(_storages(tensors), task))
            self._unfinished.append(task)
            self._main = [task] if holds else self._main
            if not self._streams:
                DeviceThread(target=self._watch, name="hangproof-watchdog", daemon=True).start()
            if stream not in self._streams:
                self._streams[stream] = queue.SimpleQueue()
                DeviceThread(
                    target=self._work, args=[self._streams[stream]], name="hangproof-stream", daemon=True
                ).start()
            self._streams[stream].put(task)
        return task

    def hold(self, task: Task) -> None:
        with self._lock:
            self._main = [*(other for other in self._main if not other.is_done), task]

    def is_busy_with(self, tensors: list[torch.Tensor]) -> bool:
        return self.capture is not None or bool(self._tasks_on(tensors))

    def synchronize(self, tensors: list[torch.Tensor] | None = None) -> None:
        """Spin until the main stream is idle, and these tensors can be read."""
        if self.capture is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.synchronisations += 1
        _spin_for([*self._main, *self._tasks_on(tensors or [])])
        self._forget_finished()
        if self._errors:
            raise self._errors.pop()

    def drain(self) -> None:
        """As torch.cuda.synchronize, which waits for every stream."""
        for task in list(self._unfinished):
            self.hold(task)
        self.synchronize()

    def bound(self, device_id: torch.device | None) -> torch.device | None:
        return torch.device("cpu") if self.eager else None

    def identify(self, device: torch.device) -> str:
        return f"device {self.index}"

    def is_capturing(self) -> bool:
        return self.capture is not None

    def mark(self, device: torch.device) -> Callable[[], bool]:
        earlier = list(self._main)
        return lambda: all(task.is_done for task in earlier)

    def follow(self, work: Any) -> Callable[[], bool]:
        return lambda: self.has_communicated

    def _tasks_on(self, tensors: list[torch.Tensor]) -> list[Task]:
        tasks = filter(None, map(self._last_use.get, _storages(tensors))) if self._last_use else ()
        return [task for task in tasks if not task.is_done]

    def _forget_finished(self) -> None:
        with self._lock:
            self._unfinished = deque(task for task in self._unfinished if not task.is_done)
            self._last_use = {key: task for key, task in self._last_use.items() if not task.is_done}

    def _work(self, tasks: queue.SimpleQueue[Task]) -> NoReturn:
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch.no_grad():
            while True:
                self._run(tasks.get())

    def _run(self, task: Task) -> None:
        while task.after:
            task.after.pop().done.wait()
        try:
            assert task.run
            task.run()
        except Exception as error:
            self._errors.append(error)
        task.run = None  # and its tensors with it
        task.is_done = True
        task.done.set()

    def _watch(self) -> NoReturn:
        while True:
            time.sleep(_WATCHDOG_SECONDS)
            self._forget_finished()
            overdue = time.monotonic() - _WATCHDOG_SECONDS
            if any(task.deadline and task.deadline < overdue for task in list(self._unfinished)):
                os.write(2, b"The queued backend's watchdog caught a collective operation timeout\n")
                os.abort()


class Graph:
    """As torch.cuda.CUDAGraph."""

    def __init__(self) -> None:
        self._launches: list[Callable[[], object]] = []

    def capture_begin(self) -> None:
        DEVICE.synchronize()
        DEVICE.capture = self._launches

    def capture_end(self) -> None:
        DEVICE.capture = None

    def replay(self) -> None:
        for launch in self._launches:
            launch()


def hang() -> NoReturn:
    while True:
        time.sleep(3600)


def aliases(value: Any) -> Any:
    """The same data in new tensors, whose shapes the host cannot change before the device gets to them."""
    with torch._C._DisableTorchDispatch():
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _storages(tensors: Iterable[torch.Tensor]) -> list[int]:
    return [_storage_of(tensor)._cdata for tensor in tensors if tensor.layout == torch.strided]


def _spin_for(tasks: list[Task]) -> None:
    for task in tasks:
        while not task.is_done:
            zlib.crc32(_BUSY_WORK)


DEVICE = Device()
