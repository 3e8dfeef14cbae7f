"""The builds in the cache: a folder for each, with its module, and a note for each way in which it has failed."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
import zlib
from collections.abc import Mapping

from hangproof.rank.record.native.recipe import Recipe, find_compiler

SCRATCH = "partial-"  # the start of the name of a folder in which a compiler works
_FAILED = "failed-"
_FOLDER = re.compile(r".+-[0-9a-f]{8}-[0-9a-f]{8}")
_DAY = 24 * 3600
_KEPT_DAYS = 30


def seal(path: str) -> None:
    """Append a checksum, which the loader passes over. Loading a truncated library kills a process with SIGBUS."""
    with open(path, "r+b") as file:
        file.write(_checksum(file.read()))
        file.flush()
        os.fsync(file.fileno())


def is_whole(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            content = file.read()
    except OSError:
        return False
    return content[-8:] == _checksum(content[:-8])


def mark_as_used(path: str) -> None:
    """Keep the build from being pruned. This writes once a day at most."""
    with contextlib.suppress(OSError):
        if _age(folder := os.path.dirname(path)) > _DAY:
            os.utime(folder)


def prune(path: str) -> None:
    """Remove the builds beside this one that no job has used for a month, and what a crashed machine has left."""
    parent = os.path.dirname(os.path.dirname(path))
    for folder in _entries(parent):
        with contextlib.suppress(OSError):  # another process may be pruning too
            if _FOLDER.fullmatch(os.path.basename(folder)):
                expired = [folder] if _age(folder) > _KEPT_DAYS * _DAY else []
                for each in expired or [each for each in _entries(folder, SCRATCH) if _age(each) > _DAY]:
                    shutil.rmtree(each)


def failure_note(recipe: Recipe, env: Mapping[str, str]) -> str:
    """The file that says why a build has failed. Another compiler, or a new release of it, gets a new try."""
    compiler = [] if (obstacle := recipe.obstacle(env)) else find_compiler(env)
    tools = f"{obstacle} {compiler} {os.stat(compiler[0]).st_mtime_ns if compiler else ''}"
    return os.path.join(os.path.dirname(recipe.path), _FAILED + _checksum(os.fsencode(tools)).decode())


def known_problem(recipe: Recipe, env: Mapping[str, str]) -> str:
    """Why no job builds this recipe. Empty if the next long one will."""
    if obstacle := recipe.obstacle(env):
        return obstacle
    with contextlib.suppress(OSError), open(failure_note(recipe, env), errors="replace") as note:
        return note.read() or "a build has failed"
    folder = os.path.dirname(recipe.path)
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    is_writable = os.path.isdir(folder) and os.access(folder, os.W_OK)
    return "" if is_writable else f"cannot write to {folder}; set HANGPROOF_CACHE"


def forget_failures(path: str) -> None:
    for note in _entries(os.path.dirname(path), _FAILED):
        with contextlib.suppress(OSError):
            os.remove(note)


def _checksum(content: bytes) -> bytes:
    return b"%08x" % zlib.crc32(content)


def _age(path: str) -> float:
    return time.time() - os.lstat(path).st_mtime


def _entries(folder: str, prefix: str = "") -> list[str]:
    try:
        return [os.path.join(folder, name) for name in os.listdir(folder) if name.startswith(prefix)]
    except OSError:
        return []
