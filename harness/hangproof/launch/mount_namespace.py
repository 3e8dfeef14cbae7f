"""Hold a mount namespace in which a job cannot change the user's files. rank/sandbox/mounts.py builds it."""

from __future__ import annotations

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hangproof.model.errors import HangproofError
from hangproof.rank.sandbox import layout, mounts

_BUILD_SECONDS = 30.0  # a network file system may never answer


class Unavailable(HangproofError):
    """This machine does not allow such a namespace."""


class Namespace(NamedTuple):
    holder: int  # the pid of a process that is in it
    uncovered: list[str]  # folders in which changes are real, as overlayfs does not work on them
    is_unprivileged: bool  # then nothing can be changed in a folder or a file of another user or group


@contextlib.contextmanager
def held(scratch: Path, cwd: Path, *shared: Path) -> Iterator[Namespace]:
    """Changes go below `scratch` and are thrown away at the end, but for those to the `shared` paths."""
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as layers:
        paths: list[str | Path] = [layers, cwd, scratch / layout.MARK, *layout.shared_folders(), *shared]
        command = [sys.executable, "-I", "-S", mounts.__file__, *map(os.path.realpath, paths)]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
        ) as holder:
            try:
                assert holder.stdout
                if not select.select([holder.stdout], [], [], _BUILD_SECONDS)[0]:
                    raise Unavailable(f"mounting took over {_BUILD_SECONDS:g} s")
                answer = holder.stdout.readline().decode(errors="replace").strip()
                if not answer.startswith("["):
                    raise Unavailable(answer)
                users = {os.readlink(f"/proc/{pid}/ns/user") for pid in (holder.pid, "self")}
                yield Namespace(holder.pid, json.loads(answer), is_unprivileged=len(users) > 1)
            finally:
                holder.kill()
