"""A job with real ledgers but no processes, on a clock that moves only while the supervisor sleeps."""

import signal
from pathlib import Path

from hangproof.launch.launcher import Launcher
from hangproof.launch.processes import Life
from hangproof.ledger import exits, records
from hangproof.ledger.writer import Writer
from hangproof.model.frames import Frame
from hangproof.model.history import ThreadCheck, ThreadStack
from hangproof.model.job import Command, Job, Limits, Script
from hangproof.model.operations import Group, Operation
from hangproof.runs.folder import RunFolder
from hangproof.session.live import Session
from hangproof.supervise.activity import Work
from hangproof.supervise.inspector import Inspector

FILE = "/nowhere/job.py"
_FOR_EVER = 1000.0


class Rank:
    """Writes the records that the recorder would for blocking gloo calls."""

    def __init__(self, folder, rank, world_size, pid, **header):
        self.rank, self.pid, self.exit_code = rank, pid, None
        self.line, self.is_busy, self.has_an_active_thread = 0, False, False
        header = {"rank": rank, "world_size": world_size, "pid": pid, "host": exits.host(), **header}
        self._ledger = Writer(str(folder.ledgers / f"rank-{rank}-{pid}-0000"), header)
        self._group, self._seq, self._open = Group("0", tuple(range(world_size)), 1, "gloo"), 0, 0
        Path(exits.path(str(folder.ledgers), pid)).touch()
        if header.get("stage") != "expected":
            self._ledger.define("formed", backends=["gloo"])

    def enter(self, op, line, peer=-1):
        self._call(op, line, peer)
        self._ledger.write(records.ACCEPTED, index=self._open)
        self._ledger.write(records.WAITING, index=self._open, count=1_800_000)

    def enqueue(self, op, line, peer=-1, returns=True):
        """A synchronous NCCL call. Unless it `returns`, the host stays inside it."""
        self._group = self._group._replace(backend="nccl")
        self._call(op, line, peer)
        self._ledger.write(records.PLACED, 0, 0, self._ledger.define("device", name=""), self._open)
        if returns:
            self._ledger.write(records.ACCEPTED, index=self._open)
            self._ledger.write(records.HELD, index=self._open)

    def reject(self):
        self._ledger.write(records.REJECTED, index=self._open)
        self._seq -= 1

    def _call(self, op, line, peer):
        ledger, self.line = self._ledger, line
        site = ledger.define("site", stack=[Frame(FILE, line, "main")], label="", origin=())
        arguments = Operation(op, self._group, "float32", 4, "", peer, timeout=600.0 * self._group.queues)
        operation = ledger.define("operation", **arguments._asdict())
        self._open = ledger.write(records.CALLED, 0, site, operation, self._seq, 4)
        self._seq += 1

    def leave(self):
        self._ledger.write(records.RETURNED, index=self._open)

    def move_another_thread(self):
        self._ledger.write(records.FORWARD, thread=1)

    def exit(self, code=0):
        if code >= 0:
            self._ledger.write(records.EXITING)
        self.exit_code = code


class ScriptedJob(Launcher, Inspector):
    """Stands in for the launcher and for the system. `at(seconds, action)` says what happens when."""

    def __init__(self, home, watched, timeout=None, stall=60, **options):
        target, nproc = (Command(("launcher",)), None) if watched else (Script("job.py"), 2)
        job = Job(target, nproc, limits=Limits(timeout, stall), cwd=home, **options)
        super().__init__(job, RunFolder.create(None, home), echo=False)
        self.now, self.ranks, self.folder = 0.0, [], self._folder
        self.signals = []  # that the supervisor has received
        self.sent = []  # the time and number of each signal to the job
        self.announced = []  # the time and result of each report
        self.closed_at, self.is_stopped = None, False
        self._events = []

    def add_ranks(self, world_size=2, only=None, **header):
        new = [
            Rank(self.folder, n, world_size, 100 + len(self.ranks) + n, **header)
            for n in only or range(world_size)
        ]
        self.ranks += new
        return new

    def at(self, seconds, *actions):
        self._events += [(seconds, action) for action in actions]

    def exit(self, status=0):
        """The command exits, if there is one."""
        if self._job.is_watched:
            self.status = status

    def supervise(self):
        def announce(result):
            self.announced.append((self.now, result))

        session = Session(self._job, self.folder, self, self, lambda: self.now, html=False, announce=announce)
        return session.run(self.signals)

    # The launcher.

    def start(self, signals):
        if self._job.is_watched:
            self.command_pid, self.root_pid = 99, 98
        else:
            self.pids = {rank: 100 + rank for rank in range(self._job.nproc)}

    def wait(self, seconds):
        self.now += seconds
        assert self.now < _FOR_EVER, "the supervisor never ended the job"
        for event in [event for event in self._events if event[0] <= self.now]:
            self._events.remove(event)
            event[1]()
        self._note_exits()

    def send(self, number, to_group):
        self.sent.append((self.now, number))

    def kill(self, pids):
        self.sent.append((self.now, signal.SIGKILL))
        for rank in self.ranks:
            if rank.pid in pids:
                rank.exit(-signal.SIGKILL)

    def close(self):
        self.closed_at = self.now
        for rank in self.ranks:
            rank.exit_code = -9 if rank.exit_code is None else rank.exit_code
            rank._ledger.close()
        self._note_exits()

    def _note_exits(self):
        if self.pids:
            self.exit_codes |= {
                rank.rank: rank.exit_code for rank in self.ranks if rank.exit_code is not None
            }

    def _live_pids(self):
        return [rank.pid for rank in self.ranks if rank.exit_code is None]

    # The system.

    def life_of(self, pid):
        return next((Life(1, rank.exit_code) for rank in self.ranks if rank.pid == pid), None)

    def has_descendants(self, pid):
        return False

    def stacks(self, pids, children, root=0, is_last=False):
        lines = {rank.pid: rank.line for rank in self.ranks}
        return {pid: [ThreadStack((Frame(FILE, lines.get(pid, 1), "main"),))] for pid in pids}

    def work(self, waiting, now):
        return {rank.pid: Work(rank.is_busy) for rank in self.ranks if rank.pid in waiting}

    def check_threads(self, pids):
        return {
            rank.pid: ThreadCheck(rank._ledger.length, (0, -1) if rank.has_an_active_thread else (0,))
            for rank in self.ranks
            if rank.pid in pids
        }

    def is_suspended(self, pids, may_all_be_stopped):
        return self.is_stopped and may_all_be_stopped
