"""Replace file functions, also for the modules that have taken them already."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinFunctionType, ModuleType
from typing import Any

from hangproof.rank.patching import WrappedBuiltin, wrap_builtin

_KEEP_THE_ORIGINALS = ("posix", "_io")  # for our own use, and that of the import system


def wrap_everywhere(
    module: ModuleType, arounds: Mapping[str, Callable[..., Any]], among: Iterable[str] = ()
) -> None:
    """As `wrap_builtin`, for each name. `among` names the only modules to search, which is much quicker."""
    wrappers = {}
    for name, around in arounds.items():
        original = getattr(module, name)
        wrap_builtin(module, name, around)
        wrappers[original] = getattr(module, name)
    for supported in (os.supports_follow_symlinks, os.supports_fd, os.supports_dir_fd):
        supported.update([wrappers[original] for original in supported if original in wrappers])
    # `tarfile` keeps its own `open`, for one, and before Python 3.11 pathlib keeps all of them in a class.
    owners: list[Any] = [
        each
        for name in list(among or sys.modules)
        if type(each := sys.modules.get(name)) is ModuleType and name not in _KEEP_THE_ORIGINALS
    ]
    owners += filter(None, [getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)])
    for owner in owners:
        for name, value in list(vars(owner).items()):
            if type(value) in (BuiltinFunctionType, WrappedBuiltin) and value in wrappers:
                setattr(owner, name, wrappers[value])
