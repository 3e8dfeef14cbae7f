"""Under `--compare-ranks`: find the line that calls a module past its DDP wrapper.

A hook on the module would be pickled with it, and would make Dynamo compile it again. So a profile function looks
on, from a step that had no reduction until that call or the next step.
"""

from __future__ import annotations

import sys
import traceback
from types import FrameType
from typing import Any

import torch

from hangproof.rank.patching import hide_from_dynamo
from hangproof.rank.record.models import guarded
from hangproof.rank.record.recorder import Recorder


class _Onlooker:
    def __init__(self, module: Any, model: int) -> None:
        self.parts = {id(each) for each in module.modules()}
        self.model = model

    def __call__(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_name in ("forward", "_call_impl") and torch.is_grad_enabled():
            self._look(frame)

    def _look(self, frame: FrameType) -> None:
        if self._is_own(frame):
            stop_looking()
            *_, outermost = (each for each, _ in traceback.walk_stack(frame) if self._is_own(each))
            _note_call(self.model, outermost.f_back)

    def _is_own(self, frame: FrameType) -> bool:
        """Whether it runs a method of the module, or of one inside it."""
        code = frame.f_code
        return code.co_varnames[:1] == ("self",) and id(frame.f_locals.get("self")) in self.parts


def look_for_call(module: Any, model: int) -> None:
    if sys.getprofile() is None:  # the job's own profiler stays
        hide_from_dynamo(_Onlooker.__call__, callees=True)
        sys.setprofile(_Onlooker(module, model))


def stop_looking() -> None:
    if isinstance(sys.getprofile(), _Onlooker):
        sys.setprofile(None)


@guarded
def _note_call(recorder: Recorder, model: int, caller: FrameType | None) -> None:
    recorder.define("bypass", model=model, site=recorder.sites.at(caller))
