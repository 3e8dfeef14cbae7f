"""In a trial of a hunt, route Python's and torch's file functions through an `Overlay`.

This is for a process that is not in the trial's mount namespace: there is none, or a daemon has started it.
"""

from __future__ import annotations

import functools
import io
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from hangproof.rank.patching import when_imported, wrap
from hangproof.rank.rebinding import wrap_everywhere
from hangproof.rank.sandbox import layout
from hangproof.rank.sandbox.overlay import Overlay
from hangproof.rank.state import state

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def use_overlay(root: str, ledgers: str) -> None:
    """Keep this process's changes under `root`, but for those in the folder of ledgers."""
    if state.overlay is None:
        state.overlay = Overlay(root, layout.shared_folders())
    if os.path.isabs(ledgers):
        state.overlay.untouched.append(os.path.realpath(ledgers))


def _overlay() -> Overlay:
    assert state.overlay
    return state.overlay


def install() -> None:
    wrap_everywhere(io, {"open": _open})
    changes = ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr")
    arounds: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(("stat", "statvfs", "access", "chdir", "listxattr", "getxattr"), _read),
        **dict.fromkeys(("lstat", "readlink"), functools.partial(_read, follow=False)),
        **dict.fromkeys(changes, _change),
        **dict.fromkeys(("remove", "unlink", "rmdir"), _remove),
        **dict.fromkeys(("rename", "replace"), _move),
        **dict.fromkeys(("link", "symlink"), _link),
        "open": _open_descriptor,
        "mkdir": _mkdir,
        "listdir": _listdir,
        "scandir": _scandir,
    }
    wrap_everywhere(os, arounds)
    when_imported("torch.serialization", _patch_torch)
    when_imported("torch.jit", _patch_torchscript)
    when_imported("safetensors", _patch_safetensors)
    when_imported("torch.distributed.rendezvous", _patch_rendezvous)


def _patch_torch(module: ModuleType) -> None:
    wrap(module, "_open_zipfile_writer", lambda original, name: original(_to_write(name)))
    wrap(module, "load", lambda original, f, *args, **kwargs: original(_to_read(f), *args, **kwargs))
    if hasattr(torch := sys.modules.get("torch"), "load"):
        vars(torch)["load"] = module.load


def _patch_torchscript(_: ModuleType) -> None:
    native = sys.modules["torch._C"]

    def save(original: Callable[..., Any], script: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        return original(script, _to_write(filename), *args, **kwargs)

    def load(original: Callable[..., Any], unit: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        return original(unit, _to_read(filename), *args, **kwargs)

    wrap(native.ScriptModule, "save", save)
    wrap(native.ScriptFunction, "save", save)
    wrap(native, "import_ir_module", load)


def _patch_safetensors(package: ModuleType) -> None:
    def save(original: Callable[..., Any], tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        return original(tensors, _to_write(filename), *args, **kwargs)

    def load(original: Callable[..., Any], filename: Any, *args: Any, **kwargs: Any) -> Any:
        return original(_to_read(filename), *args, **kwargs)

    # Those that are imported later take the functions from the package.
    for module in filter(None, [package, *map(sys.modules.get, ("safetensors.torch", "safetensors.numpy"))]):
        wrap(module, "serialize_file", save)
        wrap(module, "safe_open", load)


def _patch_rendezvous(module: ModuleType) -> None:
    wrap(module, "FileStore", lambda original, name, *args: original(_to_write(name), *args))


def _logical(path: Any, follow: bool = True, dir_fd: int | None = None) -> str | None:
    if not isinstance(path, (str, bytes, os.PathLike)) or not os.fspath(path):
        return None
    name = os.fsdecode(path)
    return _overlay().logical(name if dir_fd is None else os.path.join(_folder_of(dir_fd), name), follow)


def _folder_of(fd: int) -> str:
    return os.readlink(f"/proc/self/fd/{fd}")


def _to_read(path: Any, follow: bool = True, dir_fd: int | None = None) -> Any:
    logical = _logical(path, follow, dir_fd)
    if logical is None:
        return path
    found = _overlay().read(logical)
    is_plain = found == logical and dir_fd is None and logical == os.path.abspath(os.fsdecode(path))
    return path if is_plain else found


def _to_write(path: Any, keep: bool = False, dir_fd: int | None = None, follow: bool = True) -> Any:
    logical = _logical(path, follow, dir_fd)
    return path if logical is None else _overlay().write(logical, keep)


def _open(original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("opener"):  # which calls os.open
        return original(file, mode, *args, **kwargs)
    where = (
        _to_read(file)
        if set(mode).isdisjoint("wax+")
        else _to_write(file, "w" not in mode, follow="x" not in mode)
    )
    return original(where, mode, *args, **kwargs)


def _open_descriptor(
    original: Callable[..., int], path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None
) -> int:
    keep = not flags & os.O_TRUNC or bool(flags & os.O_EXCL)
    where = (
        _to_write(path, keep, dir_fd, not flags & os.O_EXCL)
        if flags & _WRITES
        else _to_read(path, dir_fd=dir_fd)
    )
    return original(where, flags, mode, dir_fd=dir_fd)


def _read(original: Callable[..., Any], path: Any, *args: Any, follow: bool = True, **kwargs: Any) -> Any:
    follow = follow and kwargs.get("follow_symlinks", True)
    return original(_to_read(path, follow, kwargs.get("dir_fd")), *args, **kwargs)


def _change(original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
    return original(
        _to_write(path, True, kwargs.get("dir_fd"), kwargs.get("follow_symlinks", True)), *args, **kwargs
    )


def _mkdir(original: Callable[..., None], path: Any, mode: int = 0o777, *, dir_fd: Any = None) -> None:
    logical = _logical(path, False, dir_fd)
    exists = logical is not None and _overlay().exists(logical)
    original(_to_read(path, False, dir_fd) if exists else _to_write(path, dir_fd=dir_fd), mode, dir_fd=dir_fd)


def _remove(original: Callable[..., None], path: Any, *, dir_fd: Any = None) -> None:
    if logical := _logical(path, False, dir_fd):
        _overlay().remove(logical, folder=original.__name__ == "rmdir")
    else:
        original(path, dir_fd=dir_fd)


def _move(original: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
    source, target = (
        _logical(src, False, kwargs.get("src_dir_fd")),
        _logical(dst, False, kwargs.get("dst_dir_fd")),
    )
    if source and target:
        _overlay().move(source, target)
        return
    original(
        _overlay().copy_up(source) if source else src,
        _overlay().write(target, False) if target else dst,
        **kwargs,
    )
    if source:
        _overlay().hide(source)


def _link(original: Callable[..., None], src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
    source = _to_write(src, keep=True) if original.__name__ == "link" else src
    original(source, _to_write(dst, True, kwargs.get("dir_fd"), follow=False), *args, **kwargs)


def _listed(path: Any) -> str | None:
    """The folder, if the trial has changed anything that could show in it."""
    logical = _logical(_folder_of(path) if isinstance(path, int) else path or ".")
    return logical if logical and not isinstance(path, bytes) and _overlay().may_differ(logical) else None


def _listdir(original: Callable[..., list[str]], path: Any = None) -> list[str]:
    return _overlay().names(logical) if (logical := _listed(path)) else original(path)


def _scandir(original: Callable[..., Any], path: Any = None) -> Any:
    if logical := _listed(path):
        shown = "" if isinstance(path, int) else os.fspath(path or ".")
        return _Entries(_Entry(logical, shown, name) for name in _overlay().names(logical))
    return original(path)


class _Entries:
    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass


class _Entry:
    """As `os.DirEntry`, which cannot be built."""

    def __init__(self, folder: str, shown: str, name: str) -> None:
        self.name, self.path, self._whole = name, os.path.join(shown, name), os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._whole)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._whole) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._whole) and (follow_symlinks or not self.is_symlink())
