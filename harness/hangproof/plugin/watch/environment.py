"""Pass our variables on to ranks that a test starts without them, as under `patch.dict(os.environ, clear=True)`.

Any other process gets exactly the environment that the test has given it.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Mapping
from multiprocessing import util
from typing import Any

from hangproof.rank import variables
from hangproof.rank.patching import wrap
from hangproof.rank.state import state

__tracebackhide__ = True  # pytest leaves these frames out of the tests' tracebacks

_LAUNCHERS = (
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate launch",
    "deepspeed",
)
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT")
_passed_on: dict[str, str] = {}


def pass_on(added: Mapping[str, str]) -> None:
    """From now on, these. An empty mapping stops it."""
    _passed_on.clear()
    _passed_on.update(added)
    state.install_once(_install)


def _install() -> None:
    wrap(subprocess.Popen, "__init__", _starting_a_command)
    wrap(util, "spawnv_passfds", _spawning)


def _missing(env: Mapping[Any, Any]) -> dict[str, str]:
    """hangproof's own processes have been left out on purpose."""
    is_attached = variables.WATCH in env or variables.MONITOR in env
    return {} if is_attached else {name: value for name, value in _passed_on.items() if name not in env}


def _starting_a_command(original: Callable[..., None], popen: object, *args: Any, **kwargs: Any) -> None:
    env = os.environ if kwargs.get("env") is None else kwargs["env"]
    if isinstance(env, Mapping) and len(args) < 2 and (missing := _missing(env)):
        words = args[0] if args else kwargs.get("args")
        line = " ".join(map(str, words)) if isinstance(words, list | tuple) else str(words)
        if any(name in line for name in _LAUNCHERS) or any(name in env for name in _OF_A_RANK):
            kwargs["env"] = {**env, **missing}
    original(popen, *args, **kwargs)


def _spawning(original: Callable[..., int], *args: Any) -> int:
    """The new process gets the C library's environment, so `os.environ` can stay as the test has made it."""
    missing = _missing(os.environ)
    try:
        for name, value in missing.items():
            os.putenv(name, value)
        return original(*args)
    finally:
        for name in missing:
            os.unsetenv(name)
