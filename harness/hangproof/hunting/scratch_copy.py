"""A copy of the working folder for trials to run in, on a machine that allows no mount namespace."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import stat
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hangproof.model.frames import COPY_FOLDER
from hangproof.model.job import Command, Function, Job, Module, Script, Target

_MOST_BYTES = 1 << 30
_MOST_FILES = 10_000
_NOT_COPIED = (".git", ".hangproof")
_SIGNS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")


class ScratchCopy:
    """What is too large to copy is linked to. So is all that lies beside the folder, for paths like `../data`."""

    def __init__(self, original: Path, scratch: Path) -> None:
        self._original, self._scratch = original.resolve(), scratch
        self._root = scratch / COPY_FOLDER
        self._copied: dict[Path, object] = {}  # each entry of the copy, and how it looked when it was made
        self.too_large: list[Path] = []
        self._is_linked: dict[Path, bool] = dict(self._plan())  # by the user's path, parents first

    def moved(self, job: Job) -> Job:
        """The job, with the copy wherever it names the working folder."""
        cwd = self._in_copy(self._original)
        env = {name: self._moved(value, job) for name, value in job.env.items()}
        return replace(job, target=self._moved_target(job), cwd=cwd, env={**env, "PWD": str(cwd)})

    def restore(self) -> None:
        """Make the copy, or undo what a trial has done to it."""
        self._root.mkdir(exist_ok=True)
        self._remove_changed(self._root)
        for path, is_linked in self._is_linked.items():
            if not os.path.lexists(copy := self._in_copy(path)) and os.path.lexists(path):
                if is_linked:
                    copy.symlink_to(path)
                elif path.is_symlink():
                    target = path.readlink()
                    is_inside = target.is_relative_to(self._original)
                    copy.symlink_to(self._in_copy(target) if is_inside else target)
                elif path.is_dir():
                    copy.mkdir()
                else:
                    shutil.copy2(path, copy)
                self._copied[copy] = _looks(copy)

    def _remove_changed(self, folder: Path) -> None:
        for path in folder.iterdir():
            is_folder = path.is_dir() and not path.is_symlink()
            if self._copied.get(path) != _looks(path):
                (shutil.rmtree if is_folder else os.remove)(path)
            elif is_folder:
                self._remove_changed(path)

    def _plan(self) -> Iterator[tuple[Path, bool]]:
        """Breadth first, as a job's own files lie near the top and its data further down."""
        way_down = [*reversed(self._original.parents), self._original]
        for folder, inner in itertools.pairwise(way_down):
            yield from ((path, True) for path in _entries(folder) if path != inner)
            yield inner, False
        size, files = 0, 0
        todo = deque(_entries(self._original))
        while todo:
            path = todo.popleft()
            if path.is_symlink():
                yield path, False
            elif self._is_left_alone(path):
                yield path, True
            else:
                entries = _entries(path) if path.is_dir() else []
                more = path.stat().st_size if path.is_file() else 0
                if fits := size + more <= _MOST_BYTES and files + len(entries) <= _MOST_FILES:
                    size, files = size + more, files + len(entries)
                    todo += entries
                else:
                    self.too_large.append(path)
                yield path, not fits

    def _is_left_alone(self, path: Path) -> bool:
        if path == self._scratch or not os.access(path, os.R_OK) or not (path.is_file() or path.is_dir()):
            return True
        return path.name in _NOT_COPIED or any(
            os.path.exists(path / name) for name in _SIGNS_OF_AN_ENVIRONMENT
        )

    def _in_copy(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def _moved_target(self, job: Job) -> Target | Command:
        target = job.target
        if isinstance(target, Function):
            return target
        words = tuple(self._moved(word, job) for word in target.words)
        if isinstance(target, Module):
            return Module(target.name, words[2:])
        return Script(words[0], words[1:]) if isinstance(target, Script) else Command(words)

    def _moved(self, word: str, job: Job) -> str:
        """For a path, or an option with one. A virtual environment has to be used where it is."""
        names = "|".join(re.escape(str(folder)) for folder in (self._original, job.cwd))
        match = re.fullmatch(rf"([^/=]*=)?(?:{names})(/.*)?", word)
        if not match or self._is_linked.get(self._original / (match[2] or "/").split("/")[1]):
            return word
        return f"{match[1] or ''}{self._in_copy(self._original)}{match[2] or ''}"


def _entries(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if os.access(folder, os.R_OK | os.X_OK) else []


def _looks(path: Path) -> object:
    """A value that changes with a file. A folder changes only by what is in it."""
    found = path.lstat()
    return found.st_mode if stat.S_ISDIR(found.st_mode) else (found.st_ino, found.st_size, found.st_ctime_ns)
