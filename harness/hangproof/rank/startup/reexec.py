"""Keep a rank's ledger across `os.exec*`, as when a script starts itself again with other variables.

The old program leaves a gap in the ledger, with what the new one needs. If that is a Python that loads hangproof,
it closes the gap and writes on. Otherwise the gap stays, and nothing is concluded from the rank's calls.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from hangproof.ledger import records
from hangproof.rank import variables
from hangproof.rank.patching import wrap_builtin
from hangproof.rank.record.recorder import Recorder
from hangproof.rank.startup import ledger_files
from hangproof.rank.state import state

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks

_GAP = "it replaced itself with a program that is not recorded"
_KEPT = ("identity", "was_launched_as_rank", "join_stage", "attempt", "attempt_counted_by")  # of `state`


def install() -> None:
    """The other `exec` functions call these two."""
    execve = os.execve

    def with_own_variables(original: Callable[..., Any], path: Any, args: Any) -> Any:
        return _exec(execve, path, args, os.environ) if state.recorder else original(path, args)

    wrap_builtin(os, "execve", _exec)
    os.supports_fd.add(os.execve)
    wrap_builtin(os, "execv", with_own_variables)


def resume(handover: str) -> bool:
    """Write on in the ledger that this process had before, and return whether there was one."""
    pid, _, stem = handover.partition(":")
    if pid != str(os.getpid()):  # a program in between has forked
        return False
    with open(stem + records.DEFINITIONS, "rb") as lines:
        last = json.loads(lines.readlines()[-1])
    for name, value in last["state"].items():
        setattr(state, name, tuple(value) if isinstance(value, list) else value)
    recorder = ledger_files.reopen_ledger(stem, last["records"], last["id"])
    for name, members, count in last["formed"]:
        recorder.groups.formed_earlier[name, tuple(members)] = count
    recorder.define("gap", reason="")
    return True


def _exec(original: Callable[..., Any], path: Any, argv: Any, env: Mapping[Any, Any]) -> Any:
    recorder = state.recorder
    if recorder is None:
        return original(path, argv, env)
    added = {
        variables.WATCH: state.watch_folder or variables.STACKS_ONLY,
        variables.HANDOVER: f"{os.getpid()}:{recorder.writer.stem}",
    }
    if state.is_monitored and variables.MONITOR in env and variables.MONITORED in env:
        del added[variables.WATCH]  # it may yet need another supervisor
    state.recorder = None  # other threads must not write past the length that is handed over
    try:
        with contextlib.suppress(OSError):
            recorder.writer.define("gap", reason=_GAP, **_to_hand_over(recorder))
        return original(path, argv, {**env, **added})
    finally:  # it has failed, as it does for each folder of PATH that lacks the program
        state.recorder = recorder
        recorder.define("gap", reason="")


def _to_hand_over(recorder: Recorder) -> dict[str, Any]:
    groups = recorder.groups
    formed = {**groups.formed_earlier, **{key: each.next_sequence for key, each in groups.forming.items()}}
    return {
        "records": recorder.writer.length,
        "state": {name: getattr(state, name) for name in _KEPT},
        "formed": [(*key, count) for key, count in formed.items()],
    }
