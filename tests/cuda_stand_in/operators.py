"""Run aten's CUDA operators with the CPU's kernels. The stand-in's torch imports this as its last step.

Device memory is host memory, so a CPU tensor can view it. An operator runs on the calling thread, which first
waits for the current stream. A rank therefore blocks at its next operator behind a stuck collective, where on a
GPU it would run ahead until it reads a value.
"""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map

# torch's own versions of these launch no kernel: they allocate, make views, or call the CUDA runtime.
_LEFT_TO_TORCH = frozenset(
    "_efficientzerotensor _local_scalar_dense _pin_memory _reshape_alias as_strided empty empty_strided "
    "is_pinned is_set_to record_stream resize_ set_ unfold view view_as_complex view_as_real".split()
)

_runtime = ctypes.CDLL("libcuda_stand_in.so")  # torch has loaded it already
_runtime.cudaStreamSynchronize.argtypes = [ctypes.c_void_p]


def _cpu_view(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor on the same memory."""
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    same_memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(same_memory, tensor.storage_offset(), tensor.shape, tensor.stride())


class _Call:
    """Takes the arguments of one call to the CPU, and its results back to the device."""

    def __init__(self) -> None:
        self._device: torch.device | None = None  # the first among the arguments
        # Each tensor that the CPU's kernel gets, by its id, with the argument that it stands for.
        self._arguments: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def to_cpu(self, argument: object) -> object:
        if isinstance(argument, torch.Tensor):
            if argument.is_cuda:
                self._device = self._device or argument.device
            on_cpu = _cpu_view(argument) if argument.is_cuda else argument
            self._arguments[id(on_cpu)] = (on_cpu, argument)
            return on_cpu
        if isinstance(argument, torch.device) and argument.type == "cuda":
            self._device = self._device or argument
            return torch.device("cpu")
        return None if isinstance(argument, torch.Generator) else argument  # the CPU's default one serves

    def wait_for_stream(self) -> None:
        """During a graph's capture this fails, which does no harm: the operator runs now, and is not replayed."""
        index = self._device.index if self._device else None
        stream = torch._C._cuda_getCurrentRawStream(torch.cuda.current_device() if index is None else index)
        _runtime.cudaStreamSynchronize(stream)

    def to_device(self, result: object) -> object:
        if not isinstance(result, torch.Tensor):
            return result
        if id(result) not in self._arguments:
            on_device = torch.empty_like(result, device=self._device)
            _cpu_view(on_device).copy_(result)
            return on_device
        _, argument = self._arguments[id(result)]
        if argument.shape != result.shape:  # the kernel resized its `out=`
            _cpu_view(argument.resize_(result.shape)).copy_(result)
        return argument


def _cuda_kernel(operator: Callable[..., Any]) -> Callable[..., Any]:
    def run_on_cpu(*args: Any, **kwargs: Any) -> Any:
        call = _Call()
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C.DisableTorchFunction():
            cpu_args, cpu_kwargs = tree_map(call.to_cpu, (args, kwargs))
            call.wait_for_stream()
            return tree_map(call.to_device, operator(*cpu_args, **cpu_kwargs))

    _hide_from_dynamo(run_on_cpu)
    return run_on_cpu


def _hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo would otherwise compile it, and what it calls, when a compiled function runs an operator."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def _operators_to_replace() -> Iterator[torch._ops.OpOverload]:
    yield torch.ops.aten.copy_.default  # one kernel serves every device, and launches CUDA's itself
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name_and_overload = full_name.partition("::")
        name, _, overload = name_and_overload.partition(".")
        if namespace != "aten" or name in _LEFT_TO_TORCH:
            continue
        if torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA"):
            yield getattr(getattr(torch.ops.aten, name), overload or "default")


def _replace_cuda_kernels() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden
        for operator in _operators_to_replace():
            library.impl(operator, _cuda_kernel(operator), "CUDA", allow_override=True)
    return library


_library = _replace_cuda_kernels()  # the kernels last as long as this object
