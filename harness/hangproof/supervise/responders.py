"""Ask running processes about their threads. rank/threads/responder.py is the other end."""

from __future__ import annotations

import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Collection
from typing import NamedTuple

import psutil

from hangproof.launch import processes
from hangproof.model.frames import Frame, Stack, without_own_frames
from hangproof.rank.threads.responder import SUFFIX

_POLL_SECONDS = 0.002
_ONE_AT_A_TIME = threading.Lock()  # a process has room for one answer, and two jobs' supervisors may ask it
_ANSWERS = re.compile(rf"-(\d+){re.escape(SUFFIX)}$")
_SILENT_STATES = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


class Thread(NamedTuple):
    id: int  # the system's; 0 if Python does not know it
    number: int  # in the ledger; -1 if it has made no call
    stack: Stack
    may_call: bool


class Answer(NamedTuple):
    records: int  # the length of the process's ledger at the time
    threads: list[Thread]  # the main one first
    has_native_callers: bool  # a future's callback or an RPC handler may run at any time
    responder_id: int


def ask(pids: Collection[int], question: str, patience: float) -> dict[int, Answer]:
    """A process has no answer if it has not imported torch, is stopped, or has a thread that keeps the GIL."""
    with _ONE_AT_A_TIME:
        return _ask(pids, question, patience)


def _ask(pids: Collection[int], question: str, patience: float) -> dict[int, Answer]:
    token = os.urandom(4).hex()
    files = {pid: file for pid in pids if (file := _send(pid, f"{token} {question}\n"))}
    answers: dict[int, Answer] = {}
    deadline = time.monotonic() + patience
    while files and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        for pid, file in list(files.items()):
            try:
                if answer := _read(pid, file, token):
                    answers[pid] = answer
                    del files[pid]
            except OSError:  # it has ended
                del files[pid]
    return answers


def can_run(pid: int) -> bool:
    return processes.state_of(pid) not in _SILENT_STATES


def _send(pid: int, request: str) -> str | None:
    """Return the file in which the answer will be."""
    files = processes.open_files(pid) if can_run(pid) else {}
    for name, answers in files.items():
        if (match := _ANSWERS.search(name)) and (pipe := files.get(f"pipe:[{match[1]}]")):
            with contextlib.suppress(OSError):
                fd = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
                try:
                    if os.fstat(fd).st_ino == int(match[1]):  # the number may have been reused just now
                        os.write(fd, request.encode())
                        return answers
                finally:
                    os.close(fd)
    return None


def _read(pid: int, file: str, token: str) -> Answer | None:
    with open(file, "rb") as lines:
        line = lines.readline()
    try:
        answer = json.loads(line) if token.encode() in line[:32] else None
    except ValueError:  # it is being written
        answer = None
    if answer is None:
        return None
    threads = [
        Thread(t["id"], t["number"], without_own_frames([Frame(*f) for f in t["frames"]]), t["may_call"])
        for t in answer["threads"]
    ]
    threads.sort(key=lambda thread: (thread.id != pid, thread.id))
    return Answer(answer["records"], threads, answer["has_native_callers"], answer["responder"])
