"""Build the compiled recorder beside a long job whose ranks lack it, or say once why that cannot be done."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import tempfile
from collections.abc import Callable, Mapping

from hangproof.launch import idle, processes
from hangproof.model.job import Command, Job
from hangproof.rank import variables
from hangproof.rank.forkserver import protocol
from hangproof.rank.record.native import build, stored
from hangproof.rank.record.native.recipe import OFFERED, Recipe

_DYING_SECONDS = 1.0
_LONGEST_REASON = 200
_TRY_AGAIN = "`hangproof doctor --compile` tries again"
_told: set[str] = set()  # for when no file can be written at all


class RecorderBuild:
    """One supervisor's try at one recipe."""

    def __init__(self, recipe: Recipe, env: Mapping[str, str], tell: Callable[[str], None]) -> None:
        self._recipe, self._env, self._tell = recipe, env, tell
        self._note = stored.failure_note(recipe, env)
        self._command: idle.IdleCommand | None = None
        self._lock = -1
        self.is_over = False

    @classmethod
    def for_rank(cls, pid: int, job: Job, tell: Callable[[str], None]) -> RecorderBuild | None:
        """None if that process has the compiled recorder, or does not want it."""
        offered = [path for name, path in processes.open_files(pid).items() if name.endswith(OFFERED)]
        if not offered or os.stat(offered[0]).st_uid != os.geteuid():  # we would run another user's program
            return None
        with open(offered[0]) as file:
            recipe = Recipe._make(json.load(file))
        if os.readlink(f"/proc/{pid}/ns/mnt") != os.readlink("/proc/self/ns/mnt"):
            recipe = recipe._replace(
                problem="the job is in a container; run `hangproof doctor --compile` in it"
            )
        # A launch script may have chosen the compiler, or have said where torch's libraries are.
        own = processes.environment_of(pid) if isinstance(job.target, Command) else {}
        env = {**os.environ, **job.env} if "PATH" not in own else own
        env = {name: value for name, value in env.items() if not name.startswith("HANGPROOF_")}
        return cls(recipe, {**env, variables.WATCH: "", "CUDA_VISIBLE_DEVICES": ""}, tell)

    def advance(self) -> None:
        """Start the build unless another supervisor is at it, or see how it has ended. This never waits."""
        if self._command:
            self._conclude(self._command)
        elif not self.is_over:
            self._start()

    def stop(self) -> None:
        """Have the build killed, without waiting for that."""
        if self._command:
            self._conclude(self._command)
        if self._command:
            self._command.stop()
        self.is_over = True

    def close(self) -> None:
        """Leave no process, and no partial file."""
        self.is_over = True
        if self._command:
            self._command.close(_DYING_SECONDS)
            self._command = None
        self._unlock()

    def _start(self) -> None:
        recipe, folder = self._recipe, os.path.dirname(self._recipe.path)
        if obstacle := recipe.obstacle(self._env):
            return self._give_up(obstacle)
        try:
            os.makedirs(folder, exist_ok=True)
            if not self._take_lock(os.path.join(folder, "lock")):
                return None  # its job may end first
        except OSError as error:
            return self._give_up(f"cannot write to {folder} ({error.strerror}); set HANGPROOF_CACHE")
        if stored.is_whole(recipe.path) or os.path.exists(self._note):
            return self.close()
        scratch = os.path.join(folder, stored.SCRATCH + os.urandom(4).hex())
        call = f"main_for_supervisor({list(recipe)!a}, {scratch!a})"
        argv = protocol.python_calling(build.__name__, call, recipe.python)
        self._command = idle.IdleCommand(argv, self._env, scratch, self._lock)
        return None

    def _conclude(self, command: idle.IdleCommand) -> None:
        if self.is_over or (status := command.status()) is None:
            return
        if status > 128:
            self._give_up(f"its build died of {signal.Signals(status - 128).name}; {_TRY_AGAIN}")
        elif status > 0 and status != idle.STOPPED:
            self._give_up(f"{command.last_line()[:_LONGEST_REASON]}; {_TRY_AGAIN}")
        self.close()

    def _take_lock(self, path: str) -> bool:
        self._lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._unlock()
            return False
        except OSError:  # a file system without locks. Two builds only waste spare time
            pass
        return True

    def _unlock(self) -> None:
        if self._lock >= 0:
            os.close(self._lock)
            self._lock = -1

    def _give_up(self, reason: str) -> None:
        if _is_news(self._note, reason):
            stored.prune(self._recipe.path)
            self._tell(f"each collective costs more without the compiled recorder: {reason}")
        self.close()


def _is_news(note: str, reason: str) -> bool:
    """Write the note, and return whether we are the first to. Failing that, leave a mark in the temporary folder."""
    if note in _told:
        return False
    _told.add(note)
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(note), exist_ok=True)
    with contextlib.suppress(OSError):
        return _create(note, reason)
    with contextlib.suppress(OSError):
        name = "-".join(["hangproof", str(os.geteuid()), *note.split(os.sep)[-2:]])
        return _create(os.path.join(tempfile.gettempdir(), name), "")
    return True


def _create(path: str, text: str) -> bool:
    try:
        with open(path, "x", errors="replace") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True
