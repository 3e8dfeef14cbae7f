"""Record Lightning's epochs, and tie its collectives to the user's lines.

It reduces a metric long after `self.log`, and far from it, so the stack does not show that line.
"""

from __future__ import annotations

import functools
import inspect
import sys
import zlib
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

from hangproof.frameworks.flags import RecordedFlag
from hangproof.ledger import records
from hangproof.model.frames import frame_at
from hangproof.rank.patching import when_imported, wrap
from hangproof.rank.record.labels import attributed
from hangproof.rank.record.models import guarded
from hangproof.rank.record.recorder import Recorder
from hangproof.rank.state import state

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks


def install() -> None:
    for package in ("pytorch_lightning", "lightning.pytorch"):
        when_imported(package, _patch)


def _patch(package: ModuleType) -> None:
    def find(module: str, name: str) -> Any:
        return getattr(sys.modules.get(f"{package.__name__}.{module}"), name, None)

    results = "trainer.connectors.logger_connector.result"
    wrap(find(results, "_ResultCollection"), "log", _log)
    wrap(find(results, "_ResultMetric"), "compute", _compute)
    wrap(find("callbacks", "ModelCheckpoint"), "_save_topk_checkpoint", _monitor)
    wrap(find("callbacks", "EarlyStopping"), "_run_early_stopping_check", _monitor)
    wrap(find("strategies", "Strategy"), "backward", _backward)
    wrap(find("loops.optimization.automatic", "_AutomaticOptimization"), "_training_step", _step_result)
    wrap(find("loops.fit_loop", "_FitLoop"), "on_advance_start", _epoch)
    wrap(find("loops.fit_loop", "_FitLoop"), "on_run_start", _fit_starts)
    trainer = getattr(package, "Trainer", None)
    if trainer and not hasattr(trainer, "should_stop"):
        trainer.should_stop = RecordedFlag("trainer.should_stop")


def _log(original: Callable[..., Any], results: Any, fx: str, name: str, *args: Any, **kwargs: Any) -> Any:
    if recorder := state.recorder:
        try:
            recorder.origins[name] = recorder.sites.at(sys._getframe())
        except Exception as error:
            recorder.give_up(error)
    with attributed(str(name)):
        return original(results, fx, name, *args, **kwargs)


def _logged_at(name: str) -> int:
    """The site of the latest `self.log` of this name."""
    return state.recorder.origins.get(name, 0) if state.recorder else 0


def _compute(original: Callable[..., Any], metric: Any) -> Any:
    name = str(getattr(getattr(metric, "meta", None), "name", ""))
    with attributed(name, _logged_at(name)):
        return original(metric)


def _monitor(original: Callable[..., Any], callback: Any, *args: Any, **kwargs: Any) -> Any:
    name = str(getattr(callback, "monitor", None) or "")
    with attributed(name, _logged_at(name)):
        result = original(callback, *args, **kwargs)
    if name and args and state.recorder and state.recorder.models.is_compared:
        _note_metric(callback, args[0], name)
    return result


@guarded
def _note_metric(recorder: Recorder, callback: Any, trainer: Any, name: str) -> None:
    """The callback has just read the value, so this does not wait for a device."""
    if (value := trainer.callback_metrics.get(name)) is None or trainer.world_size == 1:
        return
    # With `on_step` and `on_epoch`, Lightning adds these to the name that was logged.
    site = _logged_at(name) or _logged_at(name.removesuffix("_epoch").removesuffix("_step"))
    recorder.models.define_checksums(
        "metric",
        name=name,
        nth=trainer.global_step,
        step=recorder.steps,
        sum=f"{zlib.crc32(f'{float(value):.4g}'.encode()):08x}",
        site=site or recorder.sites.at(sys._getframe()),
        callback=type(callback).__name__,
    )


def _backward(original: Callable[..., Any], strategy: Any, *args: Any, **kwargs: Any) -> Any:
    """Tie backward to `training_step`. With automatic optimization, its result decides what is reduced."""
    with attributed("", _training_step_of(strategy)):
        return original(strategy, *args, **kwargs)


def _step_result(original: Callable[..., Any], loop: Any, *args: Any, **kwargs: Any) -> Any:
    """Tie an error to `training_step`: Lightning rejects its result only after that frame has gone."""
    try:
        return original(loop, *args, **kwargs)
    except Exception as error:
        if state.recorder:
            state.recorder.sites.blame(error, _training_step_of(getattr(loop, "trainer", None)))
        raise


def _training_step_of(owner: object) -> int:
    module, recorder = getattr(owner, "lightning_module", None), state.recorder
    if recorder and module is not None and getattr(module, "automatic_optimization", False):
        try:
            if code := _users_code(type(module).training_step):
                return recorder.sites.at_definition(code)
        except Exception as error:
            recorder.give_up(error)
    return 0


@functools.lru_cache(maxsize=8)
def _users_code(method: Callable[..., Any]) -> CodeType | None:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code if code and not frame_at(code.co_filename, 0, "").library else None


def _fit_starts(original: Callable[..., Any], loop: Any) -> Any:
    step = getattr(getattr(loop, "trainer", None), "global_step", None)
    if state.recorder and type(step) is int:
        state.recorder.note(records.TRAINING, count=step)
    return original(loop)


def _epoch(original: Callable[..., Any], loop: Any) -> Any:
    epoch = getattr(getattr(loop, "trainer", None), "current_epoch", None)
    if state.recorder and isinstance(epoch, int):
        state.recorder.note(records.EPOCH, count=epoch)
    return original(loop)
