"""Lightning's hooks and logged metrics, as points."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hangproof.model.faults import HOOKS
from hangproof.rank.faults import data, traps
from hangproof.rank.patching import when_imported, wrap

_CALLERS = ("_call_callback_hooks", "_call_lightning_module_hook", "_call_strategy_hook")
_calls: dict[str, Counter[str]] = {}  # by hook, then by who was called


def install() -> None:
    for package in ("pytorch_lightning", "lightning.pytorch"):
        when_imported(f"{package}.trainer.call", _hook_calls)
        when_imported(f"{package}.core.module", lambda module: wrap(module.LightningModule, "log", _log))


def _hook_calls(module: ModuleType) -> None:
    for name in _CALLERS:
        wrap(module, name, _calling)


def _calling(original: Callable[..., Any], trainer: Any, hook: str, *args: Any, **kwargs: Any) -> Any:
    """The callbacks, the module and the strategy each get a hook in turn. That is one point."""
    __tracebackhide__ = True
    if hook in HOOKS and traps.is_set():
        calls = _calls.setdefault(hook, Counter())
        is_first = calls[original.__name__] == max(calls.values(), default=0)
        calls[original.__name__] += 1
        if is_first:
            traps.reach(f"hook={hook}")
    return original(trainer, hook, *args, **kwargs)


def _log(original: Callable[..., Any], module: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    due = traps.reach(f"metric={name}")
    return original(
        module,
        name,
        data.disturbed(float(value) if due and type(value) is int else value, due),
        *args,
        **kwargs,
    )
