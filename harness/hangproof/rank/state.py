"""All that hangproof remembers in one of a job's processes. Every process under `hangproof watch` imports this."""

from __future__ import annotations

import _thread
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hangproof.ledger.output import OutputWriter
    from hangproof.rank.faults.armed import ArmedFaults
    from hangproof.rank.paths.probes import PathRecorder
    from hangproof.rank.record.native import CallCache
    from hangproof.rank.record.recorder import Recorder
    from hangproof.rank.sandbox.overlay import Overlay


class ProcessState:
    """What outlasts a ledger. The rest is in the `Recorder`. A forked child keeps all but that and the identity."""

    # Those that the compiled recorder reads for every call.
    __slots__ = ("__dict__", "callbacks", "intercept", "paths", "recorder", "responder_fds")

    def __init__(self) -> None:
        # Patches. `startup/attach.py` installs them.
        self.installed: list[Callable[[], object]] = []  # in order
        self.libraries: list[Any] = []  # a dispatcher kernel lasts as long as its torch.library.Library
        self.cannot_record = ""  # why torch could not be patched
        self.call_cache: CallCache | None = None
        self.overlay: Overlay | None = None

        # Recording. Without a recorder, each patch only calls what it replaced.
        self.recorder: Recorder | None = None
        self.identity: tuple[int, int] | None = None  # the rank and the world size
        self.start_thread = _thread.start_new_thread  # taken before the job runs, as gevent replaces it
        self.responder_fds: dict[int, int] = {}  # each with its inode
        self.callbacks: set[int] = set()  # the ids of those that a future has yet to run
        self.stacks_fd: int | None = None
        self.dumps_fatal_signals = False
        self.wakeup_fd: int | None = None  # ours, where Python notes the signals that the job handles

        # Under `hangproof run`.
        self.was_launched_as_rank = False
        self.runs_tests = False  # in the process of a marked test, and in its fork server
        self.adds_probes = False  # to the user's modules, as they load
        self.paths: PathRecorder | None = None
        self.probed_constants: list[tuple[object, ...]] = []  # of each code object that has probes

        # Under `hangproof watch`.
        self.watch_folder = ""  # for the ledgers
        self.is_monitored = False  # by HANGPROOF_MONITOR. `watch_folder` is then a link, while ranks run
        self.output: OutputWriter | None = None  # a forked child goes on writing to it
        self.has_reaped_a_rank = False
        self.join_stage = (0, "")  # with the pid, as a forked child starts again
        self.failure_seen_by = 0  # the pid of a launcher that has reaped a failed rank. It may fork new ones
        # At `sys.exit`: the ledger's length, the exception's id, the status, and whether no signal handler called it.
        self.exit_request = (0, 0, 0, False)

        # Faults.
        self.attempt = 1
        self.attempt_counted_by = 0  # a pid
        self.faults: ArmedFaults | None = None
        self.intercept: Callable[..., Any] | None = None  # gets each collective before the recorder does
        self.clock_offset = 0.0

    def install_once(self, *installers: Callable[[], object]) -> None:
        for install in installers:
            if install not in self.installed:
                self.installed.append(install)
                install()

    def detach(self, recorder: Recorder) -> bool:
        """Stop using this recorder, and return whether it was in use."""
        if self.recorder is not recorder:
            return False
        self.recorder = None
        return True


state = ProcessState()


def in_rank() -> bool:
    """Whether hangproof has started this process, as a rank or for a `watched` test. False in pytest's own."""
    return state.was_launched_as_rank or state.runs_tests
