"""Record the steps and epochs that Hugging Face's Trainer counts, and the callbacks that steer it."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from hangproof.frameworks.flags import RecordedFlag
from hangproof.ledger import records
from hangproof.rank.patching import when_imported, wrap
from hangproof.rank.record.variables import release
from hangproof.rank.state import state

_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


def install() -> None:
    when_imported("transformers.trainer_callback", _patch)


def _patch(module: ModuleType) -> None:
    wrap(getattr(module, "CallbackHandler", None), "on_epoch_begin", _epoch)
    wrap(getattr(module, "CallbackHandler", None), "on_train_begin", _training_starts)
    if control := getattr(module, "TrainerControl", None):
        for flag in _FLAGS:
            setattr(control, flag, RecordedFlag(f"control.{flag}", _name_callback))


def _name_callback(frame: FrameType) -> str:
    """That of the callback that is running, but for the one with which the Trainer follows its arguments."""
    variables = frame.f_locals
    kind = type(variables.get("self"))
    release(frame, variables)
    is_callback = any(base.__name__ == "TrainerCallback" for base in kind.__mro__)
    return kind.__name__ if is_callback and kind.__name__ != "DefaultFlowCallback" else ""


def _training_starts(
    original: Callable[..., Any], handler: Any, arguments: Any, progress: Any, *rest: Any, **kwargs: Any
) -> Any:
    __tracebackhide__ = True
    if state.recorder:
        state.recorder.note(records.TRAINING, count=int(getattr(progress, "global_step", 0)))
    return original(handler, arguments, progress, *rest, **kwargs)


def _epoch(
    original: Callable[..., Any], handler: Any, arguments: Any, progress: Any, *rest: Any, **kwargs: Any
) -> Any:
    __tracebackhide__ = True
    if state.recorder:
        state.recorder.note(records.EPOCH, count=int(getattr(progress, "epoch", None) or 0))
    return original(handler, arguments, progress, *rest, **kwargs)
