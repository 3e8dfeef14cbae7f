"""Record the modules that run under ZeRO-3.

It prefetches parameters by the order of the last step, so its collectives do not show which module a rank skipped.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hangproof.ledger import records
from hangproof.rank.patching import when_imported, wrap
from hangproof.rank.state import state

_names: weakref.WeakKeyDictionary[Any, dict[int, str]] = weakref.WeakKeyDictionary()  # by model, then by id


def install() -> None:
    when_imported("deepspeed.runtime.zero.parameter_offload", _patch)


def _patch(module: ModuleType) -> None:
    wrap(getattr(module, "DeepSpeedZeRoOffload", None), "pre_sub_module_forward_function", _module_starts)


def _module_starts(original: Callable[..., Any], offload: Any, module: Any) -> Any:
    __tracebackhide__ = True
    if recorder := state.recorder:
        try:
            if (name := _names_in(offload.module).get(id(module))) is not None:
                site = recorder.sites.at(sys._getframe(), name)
                recorder.writer.write(records.MODULE, recorder.thread.number, site)
        except Exception as error:
            recorder.give_up(error)
    return original(offload, module)


def _names_in(model: Any) -> dict[int, str]:
    """Those of the modules that have parameters. The model's own is empty."""
    if model not in _names:
        _names[model] = {
            id(module): name
            for name, module in model.named_modules()
            if next(module.parameters(), None) is not None
        }
    return _names[model]
