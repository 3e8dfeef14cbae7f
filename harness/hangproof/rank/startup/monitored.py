"""HANGPROOF_MONITOR: nothing of ours has started the job, so its first rank on a machine starts a supervisor.

The job's processes agree on the name of a link in the user's folder, which leads to the ledgers while a supervisor
runs. An abstract socket, named after that link, decides which rank starts it: the kernel frees one however its
holder dies, and it needs no locks from a shared file system. launch/monitored.py is the other end.

`pytest --hangproof-watch` works in the same way, with a link of its own choice. Its supervisor, session/suite.py,
stays for all the jobs of the session.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
from typing import TYPE_CHECKING

from hangproof.ledger import exits
from hangproof.rank.startup import launchers
from hangproof.rank.state import state
from hangproof.rank.variables import MONITOR, MONITORED, SUITE, WATCH

if TYPE_CHECKING:
    import _socket

# What the ranks of one job have in common, where no Python process has started them all.
_JOB_VARIABLES = "MASTER_ADDR MASTER_PORT SLURM_JOB_ID SLURM_STEP_ID PMIX_NAMESPACE OMPI_MCA_ess_base_jobid"
# Without the working folder on its path, where the job may have a `random.py` of its own.
_SUPERVISOR = "import sys; sys.path[:] = filter(None, sys.path); from hangproof.cli.{} import main; main()"
SUITE_PREFIX = "hangproof-pytest-"  # of the link's name. pytest's pid comes next
SUITE_LOG = "log"  # in that link, which is a folder: the supervisor's stderr
_FOR_THE_SUPERVISOR = 60.0  # seconds to start, from a slow file system
_FOR_THE_REPORT = 3.0


def begin() -> str | None:
    """The path of the job's link. Nothing is written or started until the process turns out to be a rank."""
    try:
        folder = os.environ[MONITOR] = os.path.abspath(os.path.expanduser(os.environ[MONITOR]))
    except OSError:  # the working folder has been deleted
        return None
    link = os.environ.get(MONITORED, "").partition(":")[2]
    if os.path.dirname(link) != folder:
        link = os.path.join(folder, f".running-{exits.host()}-{_job_name()}")
        os.environ[MONITORED] = f"{os.getpid()}:{link}"
    state.is_monitored = True
    if not is_suite(link):
        atexit.register(_wait_for_report)
    return link


def is_suite(link: str) -> bool:
    return os.path.basename(link).startswith(SUITE_PREFIX)


def address_of(link: str) -> str:
    import hashlib

    return "\0hangproof-" + hashlib.sha256(os.fsencode(link)).hexdigest()


def register(rank: int = 0, world_size: int = 0) -> str:
    """Make this rank known to the job's supervisor, and return its folder for ledgers. Empty if there is none."""
    import subprocess
    import threading

    from hangproof.rank.record.recorder import warn

    address, request = address_of(state.watch_folder), ""
    if is_suite(state.watch_folder):
        request = f'["register", {int(rank)}, {int(world_size)}]\n'
        is_alone = world_size == 1 or threading.current_thread() is not threading.main_thread()
        if is_alone and _first_pid() == str(os.getpid()):  # there is no other process that it could wait for
            return ""
    deadline = time.monotonic() + _FOR_THE_SUPERVISOR
    try:
        while time.monotonic() < deadline:
            _start_unless_running(address)
            with contextlib.suppress(ConnectionError):  # one supervisor has just left, or has yet to listen
                if folder := os.fsdecode(ask(address, request)):
                    return folder
            time.sleep(0.02)
        warn(f"{MONITOR}: no supervisor has answered")
    except subprocess.CalledProcessError:
        pass  # it has said why
    except Exception as error:  # a test may have forbidden sockets or subprocesses, with any exception
        warn(f"{MONITOR}: cannot reach a supervisor ({error})")
    return ""


def peer_of(connection: _socket.socket) -> int:
    """The pid at the other end. Any user can reach an abstract socket, so another's is refused."""
    import socket
    import struct

    layout = struct.Struct("iII")
    pid, user, _ = layout.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    if user != os.geteuid():
        raise PermissionError("another user holds its socket")
    return int(pid)


def ask(address: str, request: str) -> bytes:
    """The supervisor's whole answer."""
    with contextlib.closing(_new_socket()) as connection:
        connection.settimeout(_FOR_THE_SUPERVISOR)
        connection.connect(address)
        peer_of(connection)
        if request:
            connection.sendall(request.encode())
        return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def _first_pid() -> str:
    if is_suite(state.watch_folder):  # a test may have cleared the environment
        return os.path.basename(state.watch_folder)[len(SUITE_PREFIX) :].partition("-")[0]
    return os.environ.get(MONITORED, "").partition(":")[0] or str(os.getpid())


def _job_name() -> str:
    if not launchers.has_peers():
        return str(os.getpid())
    import zlib

    shared = " ".join(os.environ.get(name, "") for name in _JOB_VARIABLES.split())
    return f"{zlib.crc32(os.fsencode(shared)):08x}" if shared.strip() else str(os.getppid())


def _start_unless_running(address: str) -> None:
    import errno
    import socket
    import subprocess

    with contextlib.closing(_new_socket()) as listener:
        try:
            listener.bind(address)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return
            raise
        listener.listen(socket.SOMAXCONN)
        command = [sys.executable, "-c", _SUPERVISOR.format("monitor")]
        if is_suite(state.watch_folder):
            command = [os.environ.get(SUITE, sys.executable), "-c", _SUPERVISOR.format("suite")]
        subprocess.run(
            [*command, str(listener.fileno()), state.watch_folder, _first_pid()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env={**os.environ, WATCH: ""},
            start_new_session=True,  # a launcher kills a rank's whole group
            timeout=_FOR_THE_SUPERVISOR,
            check=True,
        )


def _new_socket() -> _socket.socket:
    """Not `socket.socket`, which plugins that keep tests off the network replace."""
    import _socket

    return _socket.socket(_socket.AF_UNIX)


def _wait_for_report() -> None:
    """In a launcher. When it exits, a container or a batch job ends, and takes the supervisor with it."""
    is_a_rank = state.join_stage == (os.getpid(), "joined")  # which the supervisor waits for
    deadline = time.monotonic() + _FOR_THE_REPORT
    while state.has_reaped_a_rank and not is_a_rank and time.monotonic() < deadline:
        if not os.path.lexists(state.watch_folder):
            return
        time.sleep(0.02)
