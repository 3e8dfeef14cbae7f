"""Queue each operator whose input is still on its way, so that a host blocks only where it reads a value."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Reducer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from hangproof.rank.patching import wrap
from hangproof.rank.queued.device import DEVICE, DeviceThread, aliases, tensors_in

_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_NEEDS_VALUES |= {torch.Tag.nondeterministic_seeded}  # or the random numbers would be drawn out of order
_READERS = ("tolist", "numpy", "untyped_storage", "data_ptr", "__repr__")  # these bypass the dispatcher
_reading_memory = threading.local()


class _Deferring(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a wrapper, such as DTensor, comes back here with its plain parts
        kwargs = kwargs or {}
        tensors = tensors_in([*args, *kwargs.values()])
        if all(map(_has_data, tensors)) and DEVICE.is_busy_with(tensors) and not _only_describes(func):
            if not vars(_reading_memory) and (queued := _defer(func, args, kwargs)):
                return queued[0]
            DEVICE.synchronize(tensors)
        return func(*args, **kwargs)


_new_mode: Any = _Deferring  # torch leaves its methods untyped


def install() -> None:
    _new_mode().__enter__()
    wrap(threading.Thread, "_bootstrap_inner", _in_each_thread)
    for name in _READERS:
        wrap(torch.Tensor, name, _reading)
    wrap(dist, "_verify_params_across_processes", _reading_in_cpp)
    wrap(Reducer, "_rebuild_buckets", _reading_in_cpp)


def _has_data(tensor: torch.Tensor) -> bool:
    return not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def _only_describes(func: Any) -> bool:
    name = func.overloadpacket.__name__
    is_view = func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags
    return (is_view and "resize" not in name) or name.endswith("_like") or name.startswith("new_")


def _defer(func: Any, args: Any, kwargs: Any) -> tuple[Any] | None:
    """The operator's result, to be filled in later. None if its values are needed now."""
    name, schema = func.overloadpacket.__name__, func._schema
    if not _NEEDS_VALUES.isdisjoint(func.tags) or any(t.layout != torch.strided for t in tensors_in(args)):
        return None
    own_args, own_kwargs = aliases((args, kwargs))
    inputs = tensors_in([*own_args, *own_kwargs.values()])
    in_place = schema.is_mutable and name.endswith("_") and "resize" not in name and len(schema.returns) <= 1
    if in_place:
        DEVICE.compute(lambda: func(*own_args, **own_kwargs), inputs)
        return (args[0] if schema.returns else None,)
    if schema.is_mutable and not isinstance(kwargs.get("out"), torch.Tensor):
        return None
    try:  # a run on stale copies gives results of the right shapes
        stale_args, stale_kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        result = func(*stale_args, **stale_kwargs)
    except (RuntimeError, IndexError):
        return None
    if schema.is_mutable:
        if result.shape != kwargs["out"].shape:
            return None
        DEVICE.compute(lambda: func(*own_args, **own_kwargs), inputs)
        return (kwargs["out"],)
    if not (outputs := aliases(tensors_in(result))) or any(t.layout != torch.strided for t in outputs):
        return None

    def fill() -> None:
        for output, value in zip(outputs, tensors_in(func(*own_args, **own_kwargs)), strict=True):
            output.copy_(value)

    DEVICE.compute(fill, inputs + outputs)
    return (result,)


def _reading(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    on_host = not isinstance(threading.current_thread(), DeviceThread)
    if on_host and _has_data(tensor) and DEVICE.is_busy_with([tensor]):
        DEVICE.synchronize([tensor])
    return original(tensor, *args, **kwargs)


def _reading_in_cpp(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """These copy a result to the host and read its memory. On a GPU that copy synchronises."""
    _reading_memory.now = True
    try:
        return original(*args, **kwargs)
    finally:
        del _reading_memory.now


def _in_each_thread(original: Callable[..., Any], thread: threading.Thread) -> Any:
    if isinstance(thread, DeviceThread):
        return original(thread)
    with _new_mode():
        return original(thread)
