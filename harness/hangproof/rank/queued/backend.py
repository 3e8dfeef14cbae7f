"""The backend as torch sees it. It sits below the recorder, as the CPU kernels of the `c10d` operators."""

from __future__ import annotations

import functools
import threading
import warnings
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.distributed import distributed_c10d as c10d

from hangproof.model.operations import TEST_BACKEND
from hangproof.rank.patching import wrap
from hangproof.rank.queued.device import DEVICE, Task, aliases, tensors_in
from hangproof.rank.queued.links import Communicator, PointToPoint
from hangproof.rank.state import state

_native: Any = native
_groups: dict[str, _Group] = {}  # by name
_batches: weakref.WeakKeyDictionary[Any, Task] = weakref.WeakKeyDictionary()  # by their Work
_local = threading.local()


class _Group:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.seconds = timeout.total_seconds()
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._communicators: dict[int | None, Communicator] = {}
        self._connecting = threading.Lock()

    def communicator(self, peer: int | None = None) -> Communicator:
        """The whole group's, or the one that is shared with a single peer. The first use of each blocks."""
        if peer not in self._communicators:
            with self._connecting:
                if peer not in self._communicators:
                    self._communicators[peer] = self._connect(peer)
        return self._communicators[peer]

    def collective(self, signature: str, start: Callable[[Any], Any], data: Any, holds: bool) -> Task | None:
        communicator = self.communicator()
        run = functools.partial(communicator.collective, signature, start)
        return DEVICE.submit(communicator, run, tensors_in(data), holds, self.seconds)

    def point_to_point(self, batch: list[PointToPoint], is_batch: bool) -> Task | None:
        peer = None if is_batch or DEVICE.eager else batch[0].peer
        communicator = self.communicator(peer)
        if peer is not None:
            batch = [batch[0]._replace(peer=int(peer > self._rank))]
        run = functools.partial(communicator.point_to_point, batch)
        return DEVICE.submit(communicator, run, [call.tensor for call in batch], False, self.seconds)

    def _connect(self, peer: int | None) -> Communicator:
        if peer is None:
            return Communicator(self._store, self._rank, self._size, self._timeout)
        store = dist.PrefixStore(str(sorted((self._rank, peer))), self._store)
        return Communicator(store, int(self._rank > peer), 2, self._timeout)


def install() -> None:
    dist.Backend.register_backend(TEST_BACKEND, _create, extended_api=True, devices=["cpu"])
    _native.FakeProcessGroup.supports_coalescing = True
    del _native.FakeWork.wait, _native.PythonCallbackWork.wait  # NCCL's Work has no `wait` but its base's
    wrap(dist.ProcessGroup, "_start_coalescing", _start_batch)
    wrap(dist.ProcessGroup, "_end_coalescing", _end_batch)
    wrap(dist.ProcessGroup, "shutdown", _shut_down)
    wrap(dist.Work, "wait", _wait_for_batch)
    for namespace in ("c10d", "_c10d_functional"):
        library = torch.library.Library(namespace, "IMPL")
        state.libraries.append(library)
        for qualified in torch._C._dispatch_get_all_op_names():
            if qualified.startswith(f"{namespace}::"):
                _take_over(library, qualified)


def _take_over(library: Any, qualified: str) -> None:
    namespace, _, name = qualified.partition("::")
    library.impl(name, torch.library.fallthrough_kernel, "Python")  # deferral must add no frame to a call
    if namespace == "c10d" and name != "check_for_nan":
        kernel = _kernel(getattr(torch.ops.c10d, name).default)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            for key in ("CPU", "SparseCPU"):
                library.impl(name, kernel, key, allow_override=True)


def _create(options: Any, _: object) -> Any:
    group = _Group(options.store, options.group_rank, options.group_size, options.timeout)
    _groups[options.group_id] = group
    if DEVICE.eager:
        group.communicator()
    settings = _native.FakeProcessGroup.Options()
    settings._timeout = options.timeout
    return _native.FakeProcessGroup._create_internal(options.group_rank, options.group_size, settings)


def _group_of(group: Any) -> _Group | None:
    is_ours = c10d._world.pg_backend_config.get(group) == f"cpu:{TEST_BACKEND}"
    return _groups[group.group_name] if is_ours else None


def _kernel(operator: Any) -> Callable[..., Any]:
    name, names = operator.overloadpacket.__name__, [each.name for each in operator._schema.arguments]
    # The CPU kernel is ours now. The CUDA one only passes a call to the group's backend for that device: gloo.
    on_gloo = functools.partial(operator.redispatch, torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA))

    def kernel(*args: Any) -> Any:
        group = _group_of(_native.ProcessGroup.unbox(args[names.index("process_group")]))
        if group is None:
            if DEVICE.is_busy_with(tensors_in(args)):
                DEVICE.synchronize(tensors_in(args))
            with torch._C._DisableTorchDispatch():
                return on_gloo(*args)
        if name in ("recv_any_source_", "monitored_barrier_"):
            raise RuntimeError(f"the {TEST_BACKEND} backend does not support {name.strip('_')}")
        given = dict(zip(names, aliases(args), strict=False))
        if name in ("send", "recv_"):
            work = _point_to_point(group, PointToPoint(name == "send", given["tensors"][0], args[2]))
        else:
            is_sync = not given.get("async_op", True)
            start = functools.partial(_run_on_gloo, on_gloo, given)
            task = group.collective(_signature(name, given), start, list(given.values()), is_sync)
            work = _barrier(task, is_sync) if name == "barrier" else None if is_sync else _finished(args[0])
        boxed = _native.Work.boxed(work)
        return (args[0], boxed) if len(operator._schema.returns) == 2 else boxed

    return kernel


def _run_on_gloo(operator: Callable[..., Any], given: dict[str, Any], transport: Any) -> None:
    is_average = "reduce_op" in given and given["reduce_op"].op() == dist.ReduceOp.AVG.value
    reduced = given.get("tensors", []) if is_average and "root_rank" not in given else []
    if any(not tensor.is_floating_point() for tensor in reduced):
        for tensor in reduced:  # NCCL averages integers, and gloo does not
            transport._get_backend(torch.device("cuda")).allreduce([tensor]).wait()
            tensor.div_(transport.size(), rounding_mode="trunc")
        return
    result = operator(*{**given, "process_group": transport.boxed()}.values())
    _native.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


def _signature(name: str, given: dict[str, Any]) -> str:
    """What the members have to agree on."""
    kind = name.strip("_").partition("_")[0]
    data = given.get("input_tensors" if name == "gather_" else next(iter(given)))
    size = 0 if kind in ("barrier", "alltoall") else sum(t.numel() * t.itemsize for t in tensors_in(data))
    return f"{kind} {size} {given.get('root_rank')}"


def _finished(outputs: Any) -> Any:
    """NCCL's future is done as soon as the call is queued, and waiting for its Work does not block."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(tensors_in(outputs))
    return _native._create_work_from_future(future)


def _barrier(task: Task | None, is_sync: bool) -> Any:
    if is_sync:
        return DEVICE.synchronize()
    return _native.PythonCallbackWork(functools.partial(_wait, task, True))


def _point_to_point(group: _Group, call: PointToPoint) -> Any:
    if (batch := getattr(_local, "batch", None)) is not None:
        group.communicator()
        return batch.append(call)
    return _native.PythonCallbackWork(functools.partial(_wait, group.point_to_point([call], False), False))


def _wait(task: Task | None, blocks: bool, timeout: timedelta | None = None) -> bool:
    if task:
        if timeout and not task.done.wait(timeout.total_seconds()):
            raise dist.DistBackendError("Operation timed out")
        DEVICE.hold(task)
    if blocks:
        DEVICE.synchronize()
    return True


def _start_batch(original: Callable[..., Any], group: Any, *args: Any) -> Any:
    _local.batch = [] if _group_of(group) else None
    return original(group, *args)


def _end_batch(original: Callable[..., Any], group: Any, *args: Any) -> Any:
    batch, _local.batch, own = _local.batch, None, _group_of(group)
    work = original(group, *args)
    if own and batch and (task := own.point_to_point(batch, is_batch=True)):
        _batches[work] = task
    return work


def _wait_for_batch(original: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
    _wait(_batches.pop(work, None), blocks=False)
    return original(work, *args, **kwargs)


def _shut_down(original: Callable[..., Any], group: Any) -> Any:
    if _group_of(group):
        DEVICE.drain()
    return original(group)
