"""Lightning's hooks, logged metrics and checkpoints, as points."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hangproof.model.faults import HOOKS
from hangproof.rank.faults import checkpoints, points
from hangproof.rank.patching import when_imported, wrap

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks
_CALLERS = ("_call_callback_hooks", "_call_lightning_module_hook", "_call_strategy_hook")
_calls: dict[str, Counter[str]] = {}  # by hook, then by who was called


def install() -> None:
    for package in ("pytorch_lightning", "lightning.pytorch"):
        when_imported(f"{package}.trainer.call", _hook_calls)
        when_imported(f"{package}.core.module", lambda module: wrap(module.LightningModule, "log", _log))
    for package in ("lightning_fabric", "lightning.fabric"):
        when_imported(
            f"{package}.plugins.io.torch_io",
            lambda module: wrap(module, "_atomic_save", checkpoints.one_checkpoint),
        )
    # Lightning saves to memory, and then writes that through fsspec.
    when_imported(
        "fsspec.implementations.local", lambda module: wrap(module.LocalFileOpener, "write", _write)
    )


def _hook_calls(module: ModuleType) -> None:
    for name in _CALLERS:
        wrap(module, name, _calling)


def _calling(original: Callable[..., Any], trainer: Any, hook: str, *args: Any, **kwargs: Any) -> Any:
    """Count a hook as one point, although the callbacks, the module and the strategy each get it in turn."""
    if hook in HOOKS and points.armed_faults():
        calls = _calls.setdefault(hook, Counter())
        is_first = calls[original.__name__] == max(calls.values(), default=0)
        calls[original.__name__] += 1
        if is_first:
            points.reach(f"hook={hook}")
    return original(trainer, hook, *args, **kwargs)


def _log(original: Callable[..., Any], module: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    due = points.reach(f"metric={name}")
    if due and type(value) is int:
        value = float(value)
    return original(module, name, points.with_changed_values(value, due), *args, **kwargs)


def _write(original: Callable[..., Any], file: Any, data: Any) -> Any:
    if not checkpoints.is_due():
        return original(file, data)
    original(file, data[: len(data) // 2])
    file.flush()
    checkpoints.fail(file.path)
