"""An overlay file system: every change goes to one folder, and nothing else is touched.

`upper/` mirrors absolute paths and holds what was written. `hidden/` has a mark for each path that was removed.
"""

from __future__ import annotations

import errno
import hashlib
import os
import posix  # the functions themselves: those in `os` are about to be replaced
import stat

from hangproof.model.frames import COPY_FOLDER

_MAX_LINKS = 40  # as many as Linux follows in one path


class Overlay:
    def __init__(self, root: str, untouched: list[str]) -> None:
        self.upper, self._hidden = os.path.join(root, "upper"), os.path.join(root, "hidden")
        self._copy = os.path.join(root, COPY_FOLDER)  # used as it is, but links lead out of it
        self.untouched = [root, *untouched]  # folders that are used as they are

    def logical(self, path: str, follow: bool = True) -> str | None:
        """The absolute path without symbolic links; None if it is not under the overlay."""
        done, todo, links = "", os.path.join(os.getcwd(), path).split("/")[::-1], 0
        while todo:
            name = todo.pop()
            if name in ("", ".", ".."):
                if name == "..":
                    done = done.rpartition("/")[0]
                continue
            done = "" if f"{done}/{name}" == self.upper else f"{done}/{name}"
            if done in self.untouched and not os.path.join(done, *todo[::-1]).startswith(
                (self.upper, self._copy)
            ):
                return None
            if done and (follow or any(todo)) and links < _MAX_LINKS and self._is_link(done):
                target, links = posix.readlink(self.read(done)), links + 1
                done = "" if target.startswith("/") else done.rpartition("/")[0]
                todo += target.split("/")[::-1]
        return None if done.startswith(self._copy) else done or "/"

    def read(self, path: str) -> str:
        """Where the path's content is now."""
        ours = _mode(self.upper + path)
        is_own = ours and not (stat.S_ISDIR(ours) and stat.S_ISDIR(_mode(path)))
        return self.upper + path if is_own or self._is_hidden(path) else path

    def write(self, path: str, keep: bool) -> str:
        """Where to write the path, with a copy of its content if that is to be kept."""
        now, ours, parent = self.read(path), self.upper + path, os.path.dirname(path)
        mode = _mode(now)
        if mode and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)):
            return now  # a pipe or a device holds nothing
        if stat.S_ISDIR(_mode(self.read(parent))):
            _make_folders(self.upper + parent)
            if (keep or stat.S_ISDIR(mode)) and mode and now != ours:
                _copy(now, ours)
        return ours

    def names(self, path: str) -> list[str]:
        found = posix.listdir(self.read(path))
        ours = posix.listdir(self.upper + path) if stat.S_ISDIR(_mode(self.upper + path)) else []
        return [name for name in dict.fromkeys(found + ours) if self.exists(os.path.join(path, name))]

    def may_differ(self, path: str) -> bool:
        return bool(_mode(self.upper + path) or _mode(self._hidden))

    def exists(self, path: str) -> bool:
        return bool(_mode(self.read(path)))

    def remove(self, path: str, folder: bool) -> None:
        mode = posix.lstat(self.read(path)).st_mode
        if stat.S_ISDIR(mode) != folder or (folder and self.names(path)):
            number = errno.EISDIR if not folder else errno.ENOTEMPTY if stat.S_ISDIR(mode) else errno.ENOTDIR
            raise OSError(number, os.strerror(number), path)
        self.hide(path)
        if _mode(self.upper + path):
            (posix.rmdir if folder else posix.unlink)(self.upper + path)

    def move(self, source: str, target: str) -> None:
        self.copy_up(source)
        if self.exists(target) and any(stat.S_ISDIR(_mode(self.read(path))) for path in (source, target)):
            self.copy_up(target)  # so that the system refuses what it should
        posix.rename(self.upper + source, self.write(target, keep=False))
        self.hide(source)
        self.hide(target)

    def copy_up(self, path: str) -> str:
        if stat.S_ISDIR(posix.lstat(self.read(path)).st_mode):
            for name in self.names(path):
                self.copy_up(os.path.join(path, name))
        return self.write(path, keep=True)

    def hide(self, path: str) -> None:
        if _mode(path):
            _make_folders(self._hidden)
            posix.close(posix.open(self._mark(path), os.O_CREAT | os.O_WRONLY, 0o600))

    def _is_link(self, path: str) -> bool:
        may_be = stat.S_ISLNK(_mode(path)) or stat.S_ISLNK(_mode(self.upper + path))  # quicker than `read`
        return may_be and stat.S_ISLNK(_mode(self.read(path)))

    def _is_hidden(self, path: str) -> bool:
        if not _mode(self._hidden):
            return False
        while path not in ("", "/"):
            if _mode(self._mark(path)):
                return True
            path = os.path.dirname(path)
        return False

    def _mark(self, path: str) -> str:
        return os.path.join(self._hidden, hashlib.sha256(os.fsencode(path)).hexdigest())


def _mode(path: str) -> int:
    try:
        return posix.lstat(path).st_mode
    except (OSError, ValueError):
        return 0


def _make_folders(path: str) -> None:
    if not _mode(path):
        _make_folders(os.path.dirname(path))
        try:
            posix.mkdir(path)
        except FileExistsError:  # another rank was quicker
            return


def _copy(source: str, target: str) -> None:
    """The target appears whole, and not over another rank's copy, which may have been written to."""
    mode, partial = _mode(source), f"{target}.{os.getpid()}.partial"
    if stat.S_ISDIR(mode):
        return _make_folders(target)
    if stat.S_ISLNK(mode):
        posix.symlink(posix.readlink(source), partial)
    else:
        theirs = posix.open(source, os.O_RDONLY)
        ours = posix.open(partial, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(mode))
        try:
            while os.sendfile(ours, theirs, None, 1 << 30):
                pass
        finally:
            posix.close(theirs)
            posix.close(ours)
    try:
        posix.link(partial, target, follow_symlinks=False)
    except FileExistsError:
        pass
    finally:
        posix.unlink(partial)
    return None
