"""Fetch torch's Flight Recorder from ranks that are safely blocked."""

from __future__ import annotations

import importlib.util
import json
import re
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from hangproof.attaching.watching import Watched
from hangproof.importers.py_spy import absolute
from hangproof.importers.snapshots import has_entries
from hangproof.model.attached import NoDumpReason, Ranks, RankSample
from hangproof.model.frames import frame_at, without_own_frames
from hangproof.model.operations import Raised
from hangproof.supervise.system_calls import blocked_in

SECONDS = 5.0
_START_SECONDS = 2.0  # for the injector's own Python
_MOST_WAKEUPS = 10  # while it was watched. A watchdog has a few, of microseconds each
_INJECTOR = Path(__file__).with_name("injector.py")
_NO_HYPNO = "--inject needs hypno: pip install hypno, which on this Python needs a C compiler"


class Answer(NamedTuple):
    dumps: Mapping[str, bytes] = MappingProxyType({})  # by backend
    reason: NoDumpReason | None = None  # why there are none
    error: str = ""
    rank: int | None = None  # as torch has it
    world_size: int = 0
    handling: Raised | None = None
    groups: tuple[tuple[str, Ranks], ...] = ()


def fetch(watched: Watched, refused: Mapping[int, NoDumpReason]) -> dict[int, Answer]:
    """An answer for each rank. Those that are refused are not touched."""

    def ask(sample: RankSample) -> Answer:
        if sample.rank in refused:
            return Answer(reason=refused[sample.rank])
        if importlib.util.find_spec("hypno") is None:
            return Answer(reason="failed", error=_NO_HYPNO)
        thread_id = _thread_to_borrow(sample.pid, watched.idle_threads[sample.rank])
        return _ask(sample, thread_id) if thread_id else Answer(reason="not blocked")

    with ThreadPoolExecutor(len(watched.samples)) as pool:
        return dict(zip(watched.samples, pool.map(ask, watched.samples.values()), strict=True))


def _thread_to_borrow(pid: int, wakeups: Mapping[int, int]) -> int | None:
    """One that sleeps in the kernel: the injector does not restore the vector registers of one that runs.

    Of those that sleep alike, the main thread comes last. It gets the process's signals, and one of those would
    cut the injection short.
    """
    quiet = [key for key, count in wakeups.items() if count <= _MOST_WAKEUPS]
    asleep = [key for key in quiet if blocked_in(pid, key) != "other"]
    return min(asleep, key=lambda key: (wakeups[key], key == pid), default=None)


def _ask(sample: RankSample, thread_id: int) -> Answer:
    # Its folder must not come first in `sys.path`, as it would for a script.
    code = f"import runpy; runpy.run_path({str(_INJECTOR)!r}, run_name='__main__')"
    command = [sys.executable, "-c", code, str(sample.pid), str(thread_id), str(SECONDS)]
    injector = subprocess.Popen(
        command,
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        output = injector.communicate(timeout=SECONDS + _START_SECONDS)[0]
    except subprocess.TimeoutExpired:  # it is left to give the thread back, as soon as that has had the GIL
        output = b""
        injector.poll()
        if injector.stdout:
            injector.stdout.close()
    try:
        return _parse(output, sample.cwd) if output else Answer(reason="no answer")
    except (ValueError, LookupError, TypeError):
        return Answer(reason="failed", error="its answer could not be read")


def _parse(output: bytes, cwd: str) -> Answer:
    line, _, rest = output.partition(b"\n")
    facts, dumps = json.loads(line), {}
    for backend, size in facts["sizes"].items():
        dumps[re.sub(r"[^\w-]", "", backend)], rest = rest[:size], rest[size:]
    handling = _raised(facts["handling"], cwd) if facts.get("handling") else None
    groups = tuple((name, tuple(map(int, ranks))) for name, ranks in facts.get("groups", {}).items())
    answer = Answer(dumps, None, "", facts.get("rank"), facts.get("world_size", 0), handling, groups)
    if "error" in facts:
        return answer._replace(reason="failed", error=str(facts["error"]))
    if any(map(has_entries, dumps.values())) or answer.rank is None:
        return answer
    return answer._replace(reason="recorder is off", error=str(facts["torch"]))


def _raised(facts: dict[str, Any], cwd: str) -> Raised:
    frames = [frame_at(absolute(file, cwd), line, function) for file, line, function in facts["frames"]]
    return Raised(facts["type"], facts["message"], without_own_frames(frames))
