"""Record the epochs that Hugging Face's Trainer counts."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from hangproof.ledger import records
from hangproof.rank.patching import when_imported, wrap
from hangproof.rank.state import state


def install() -> None:
    when_imported("transformers.trainer_callback", _patch)


def _patch(module: ModuleType) -> None:
    wrap(getattr(module, "CallbackHandler", None), "on_epoch_begin", _epoch)


def _epoch(
    original: Callable[..., Any], handler: Any, arguments: Any, progress: Any, *rest: Any, **kwargs: Any
) -> Any:
    __tracebackhide__ = True
    if state.recorder:
        state.recorder.note(records.EPOCH, count=int(getattr(progress, "epoch", None) or 0))
    return original(handler, arguments, progress, *rest, **kwargs)
