"""Under `hangproof watch` nobody tells a process that it is a rank. It finds out, in up to three stages.

It is *expected* if its launcher gave it a number, *joining* once it calls `init_process_group`, and *joined* once
the job's store has told it its place in the order of joining. The supervisor sorts ledgers into jobs by these.
A process without a default group joins by building a group by hand.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from hangproof import faults
from hangproof.ledger import exits
from hangproof.rank.patching import wrap
from hangproof.rank.record import exit_status, members, rendezvous
from hangproof.rank.startup import launchers, monitored
from hangproof.rank.state import state

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks


class RankIdentity:
    """Follows the process through the stages, and calls `open_ledger` each time that it starts on a job."""

    def __init__(self, open_ledger: Callable[..., None]) -> None:
        self._open_ledger = open_ledger

    def install(self) -> None:
        c10d = sys.modules.get("torch.distributed.distributed_c10d")
        wrap(c10d, "rendezvous", self._rendezvous)
        wrap(c10d, "_new_process_group_helper", self._new_group)
        wrap(sys.modules.get("torch.multiprocessing.spawn"), "_wrap", self._spawned)
        for backend_class in members.backend_classes():
            wrap(backend_class, "__init__", self._building)

    def expect(self, rank: int, world_size: int) -> None:
        """Record as the rank that a launcher has named. `world_size` is 0 where it does not say."""
        self._enter("expected", rank, world_size, address=rendezvous.address("env://"))

    def _spawned(self, original: Callable[..., Any], function: Any, index: int, *args: Any) -> Any:
        self.expect(index, 0)
        return original(exit_status.recording_failure(function), index, *args)

    def _rendezvous(
        self, original: Callable[..., Any], url: str, rank: int = -1, world_size: int = -1, **kwargs: Any
    ) -> Any:
        if identity := rendezvous.identity(url, rank, world_size):
            self._enter("joining", *identity, address=rendezvous.address(url))
        return original(url, rank, world_size, **kwargs)

    def _new_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) >= 5:
            world_size, rank, ranks, backend, store = args[:5]
            if not ranks and backend != "fake" and 0 <= rank < world_size:
                _count_attempt(rank)
                self._enter("joined", rank, world_size, **_join_order(store))
        return original(*args, **kwargs)

    def _building(self, original: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any) -> Any:
        building = members.by_hand(args, kwargs)
        if building and _is_a_new_job(building):
            _count_attempt(building.rank)
            self._enter("joined", building.rank, building.size, **_join_order(building.store))
        return original(backend, *args, **kwargs)

    def _enter(self, stage: str, rank: int, world_size: int, **facts: object) -> None:
        pid, folder = os.getpid(), state.watch_folder
        before = state.join_stage[1] if state.join_stage[0] == pid else ""
        state.join_stage = (pid, stage)
        if before == "joined" and state.recorder:
            for built in list(state.recorder.groups.hand_built.values()):
                if built.backend() is not None:  # it may go on using this one, unrecorded
                    state.recorder.aborted(built.state.group)
            state.recorder.define("process", left=True)  # a new default group is a new attempt
        if before in ("", "joined"):
            if state.is_monitored and not (folder := monitored.register(rank, world_size)):
                return
            with contextlib.suppress(OSError):
                os.close(os.open(exits.path(folder, pid), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666))
            self._open_ledger(folder, rank, world_size, stage=stage, **_process_facts(), **facts)
            launchers.claim_rank_variables()  # the script may have set them itself
        elif state.recorder:
            state.identity = (rank, world_size)
            state.recorder.define("process", stage=stage, rank=rank, world_size=world_size, **facts)
        if state.recorder:
            state.recorder.groups.job = str(facts.get("job", ""))


def _is_a_new_job(building: members.Building) -> bool:
    """Whether a group that is built by hand says which rank the process is, better than anything before it."""
    if threading.current_thread() is not threading.main_thread():  # threads may play all the ranks
        return False
    if state.join_stage[0] != os.getpid() or state.identity is None:
        return True
    if state.join_stage[1] == "joined":
        return building.size > state.identity[1] and not sys.modules["torch.distributed"].is_initialized()
    return state.identity[1] == 0 or state.identity == (building.rank, building.size)


def _process_facts() -> dict[str, object]:
    def number(*names: str) -> int | None:
        return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), None)

    return {
        "host": exits.host(),
        "parent": os.getppid(),
        "opened": time.time_ns(),
        "node": number("GROUP_RANK", "NODE_RANK", "SLURM_NODEID"),
        "per_node": number("LOCAL_WORLD_SIZE"),
        "restart": number("TORCHELASTIC_RESTART_COUNT"),
        "max_restarts": number("TORCHELASTIC_MAX_RESTARTS"),
        # Each of torchrun's workers leads a session. Under other launchers, a later program may be this rank.
        "only": "TORCHELASTIC_RUN_ID" in os.environ and os.getsid(0) == os.getpid(),
    }


def _count_attempt(rank: int) -> None:
    """Find which attempt this is, for faults, by leaving a file for each.

    Not every launcher counts restarts, and torchrun's agents each count only their own failures.
    """
    if state.attempt_counted_by == os.getpid() or not os.environ.get(faults.VARIABLE):
        return
    state.attempt_counted_by, restarts = os.getpid(), os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    for attempt in itertools.count(int(restarts) + 1 if restarts.isdecimal() else 1):
        state.attempt = attempt
        path = os.path.join(state.watch_folder, f"rank-{rank}.attempt-{attempt}")
        try:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o666))
        except FileExistsError:
            continue
        except OSError:
            pass
        return


def _join_order(store: Any) -> dict[str, object]:
    """A name for the job that every node agrees on, and an order that needs no clock. Neither call waits."""
    try:
        job = store.compare_set("hangproof/job", "", os.urandom(8).hex()).decode()
        return {"job": job, "ticket": int(store.add("hangproof/tickets", 1))}
    except Exception:
        return {}
