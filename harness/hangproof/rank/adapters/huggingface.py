"""Hugging Face's Trainer counts the epochs."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from hangproof.ledger import records
from hangproof.rank import recorder as recording
from hangproof.rank.patching import when_imported, wrap


def install() -> None:
    when_imported("transformers.trainer_callback", _patch)


def _patch(module: ModuleType) -> None:
    wrap(getattr(module, "CallbackHandler", None), "on_epoch_begin", _epoch)


def _epoch(
    original: Callable[..., Any], handler: Any, arguments: Any, state: Any, *rest: Any, **kwargs: Any
) -> Any:
    __tracebackhide__ = True
    if recording.active:
        recording.active.note(records.EPOCH, count=int(getattr(state, "epoch", None) or 0))
    return original(handler, arguments, state, *rest, **kwargs)
