"""A program that builds a mount namespace in which the user's files have an overlayfs on top, and then holds it.

    python -I -S mounts.py LAYERS CWD MARK [SHARED...]

Changes go to the folder LAYERS, but those to the SHARED paths are real. The file MARK is made inside, so a process
can tell where it is. It prints the folders that could not be covered, as JSON, and exits when its stdin closes.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import json
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_REMOUNT, _MS_BIND, _MS_MOVE, _MS_REC, _MS_SLAVE = 0x20, 0x1000, 0x2000, 0x4000, 0x80000
_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # a user namespace may not drop these
# Only root can have the first, with which a folder can be renamed. Without `volatile`, each unmount syncs the disk.
_OVERLAY_OPTIONS = ("redirect_dir=on,volatile", "userxattr,volatile")
_LARGEST_COPY = 16 << 20
_libc = ctypes.CDLL(None, use_errno=True)


def join(holder: int) -> None:
    """Move this process, which must have one thread, into the namespace that the program with this pid holds."""
    for kind in ("user", "mnt"):
        theirs = f"/proc/{holder}/ns/{kind}"
        if os.readlink(theirs) != os.readlink(f"/proc/self/ns/{kind}"):
            with open(theirs, "rb") as namespace:
                _check(_libc.setns(namespace.fileno(), 0), "setns")


def main(layers: str, cwd: str, mark: str, *shared: str) -> None:
    is_privileged = _unshare()
    _mount("none", "/", _MS_REC | _MS_SLAVE)  # nothing that we mount shows outside
    tree = _Tree(layers, shared)
    tree.cover("/")
    # Outer paths first. The working folder may lie in a shared one, or below one that we could not copy up.
    for path in sorted({*shared, cwd, *_sockets()}, key=len):
        if path != cwd:
            with contextlib.suppress(OSError):  # it does not exist, or not for this user
                tree.share(path)
        elif cwd != "/" and (not is_privileged or tree.is_shared(cwd)):
            tree.cover(cwd)
    if any(_is_within(cwd, folder) for folder in tree.uncovered):
        raise OSError("overlayfs cannot be mounted on the working folder")
    Path(tree.root + mark).touch()
    if os.path.exists(mark):
        os.remove(mark)
        raise OSError("overlayfs cannot be mounted on the temporary folder")
    _mount(tree.root, "/", _MS_MOVE)
    print(json.dumps(tree.uncovered), flush=True)
    sys.stdin.read()


class _Tree:
    """A new root folder that looks like the real one."""

    def __init__(self, layers: str, shared: tuple[str, ...]) -> None:
        self._layers, self._shared, self._numbers = layers, shared, itertools.count()
        self._mount_points = _mount_points()
        self.uncovered: list[str] = []
        self.root = self._new_folder()

    def is_shared(self, path: str) -> bool:
        return any(_is_within(path, folder) for folder in self._shared)

    def share(self, path: str) -> None:
        _mount(path, self.root + path, _MS_BIND | _MS_REC)

    def cover(self, path: str) -> None:
        if not os.path.isdir(path):
            return self._cover_file(path)
        inner = [point for point in self._mount_points if point != path and _is_within(point, path)]
        if os.statvfs(path).f_flag & os.ST_RDONLY or not os.access(path, os.X_OK):
            self.share(path)
        elif not self._overlay(path):
            if inner and os.access(path, os.R_OK):
                return self._rebuild(path)
            self.share(path)
            self.uncovered.append(path)
        for point in inner:
            is_outermost = not any(other != point and _is_within(point, other) for other in inner)
            if is_outermost and os.path.exists(point):
                (self.share if point in self._shared else self.cover)(point)
        return None

    def _overlay(self, path: str) -> bool:
        folders = {"lowerdir": path, "upperdir": self._new_folder(like=path), "workdir": self._new_folder()}
        # By descriptor, as a path may have a comma.
        fds = {name: os.open(folder, os.O_PATH) for name, folder in folders.items()}
        named = ",".join(f"{name}=/proc/self/fd/{fd}" for name, fd in fds.items())
        try:
            for options in _OVERLAY_OPTIONS:
                with contextlib.suppress(OSError):
                    _mount("overlay", self.root + path, 0, "overlay", f"{named},{options}")
                    return True
            return False
        finally:
            for fd in fds.values():
                os.close(fd)

    def _rebuild(self, folder: str) -> None:
        """Cover each entry, as only root may put an overlay on a folder that has mounts in it."""
        _mount(self._new_folder(like=folder), self.root + folder, _MS_BIND)
        for entry in os.scandir(folder):
            with contextlib.suppress(FileNotFoundError, PermissionError):  # then the job cannot use it either
                ours = self.root + entry.path
                if entry.is_symlink():
                    os.symlink(os.readlink(entry.path), ours)
                elif _is_worth_copying(entry.path):
                    shutil.copy2(entry.path, ours)
                else:
                    (Path.mkdir if entry.is_dir() else Path.touch)(Path(ours))
                    (self.share if entry.path in self._shared else self.cover)(entry.path)

    def _cover_file(self, path: str) -> None:
        if _is_worth_copying(path):
            return _mount(shutil.copy2(path, self._new_folder()), self.root + path, _MS_BIND)
        self.share(path)
        if os.path.isfile(path):
            locked = os.statvfs(path).f_flag & _LOCKED_FLAGS
            _mount("none", self.root + path, _MS_REMOUNT | _MS_BIND | os.ST_RDONLY | locked)
        return None

    def _new_folder(self, like: str | None = None) -> str:
        os.mkdir(folder := os.path.join(self._layers, str(next(self._numbers))))
        if like:
            os.chmod(folder, stat.S_IMODE(os.stat(like).st_mode) | stat.S_IRWXU)
        return folder


def _unshare() -> bool:
    """Get a mount namespace, and return whether that took no user namespace."""
    if _libc.unshare(_CLONE_NEWNS) == 0:
        return True
    user, group = os.geteuid(), os.getegid()
    _check(_libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS), "unshare")
    for name, text in (
        ("setgroups", "deny"),
        ("uid_map", f"{user} {user} 1"),
        ("gid_map", f"{group} {group} 1"),
    ):
        Path("/proc/self", name).write_text(text)
    return False


def _mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    paths = (os.fsencode(source), os.fsencode(target))
    _check(_libc.mount(*paths, kind.encode(), ctypes.c_ulong(flags), options.encode()), "mount")


def _check(result: int, call: str) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), f"{call}: {os.strerror(ctypes.get_errno())}")


def _mount_points() -> list[str]:
    fields = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    unescaped = (re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field) for field in fields)
    return sorted(set(map(os.fsdecode, unescaped)))


def _sockets() -> Iterator[str]:
    """Those that a server listens on, such as CUDA's MPS. They cannot be reached through an overlay."""
    for line in Path("/proc/net/unix").read_bytes().splitlines():
        path = os.fsdecode(line.split(None, 7)[-1])
        with contextlib.suppress(OSError):
            if path.startswith("/") and stat.S_ISSOCK(os.stat(path).st_mode):
                yield os.path.realpath(path)


def _is_worth_copying(path: str) -> bool:
    return (
        os.path.isfile(path) and os.access(path, os.R_OK | os.W_OK) and os.path.getsize(path) <= _LARGEST_COPY
    )


def _is_within(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(error.strerror or str(error))
