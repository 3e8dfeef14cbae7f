"""Under `hangproof watch` nobody tells a process that it is a rank. It finds out, in up to three stages.

It is *expected* if its launcher gave it a number, *joining* once it calls `init_process_group`, and
*joined* once it has a ticket from the job's store. `ledger/roster.py` sorts ledgers into jobs by these.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from hangproof import faults
from hangproof.ledger import exits
from hangproof.rank import endings, rendezvous, watched
from hangproof.rank import recorder as recording
from hangproof.rank.patching import wrap
from hangproof.rank.startup import attach

_folder = ""
_counted_by = 0
_stage = (0, "")  # with the pid, as a forked child starts again


def install(folder: str) -> None:
    """Once torch is imported. This works on releases that cannot be recorded, too."""
    global _folder
    _folder = folder
    attach.install_hooks()
    endings.install(folder)
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    wrap(c10d, "rendezvous", _meeting)
    wrap(c10d, "_new_process_group_helper", _forming)
    wrap(sys.modules.get("torch.multiprocessing.spawn"), "_wrap", _spawned)


def expect(folder: str, rank: int, world_size: int) -> None:
    """`world_size` is 0 where the launcher does not say."""
    global _folder
    _folder = folder
    attach.install_hooks()
    endings.install(folder)
    _enter("expected", rank, world_size, address=rendezvous.address("env://"))


def _enter(stage: str, rank: int, world_size: int, **facts: object) -> None:
    global _stage
    before = _stage[1] if _stage[0] == os.getpid() else ""
    _stage = (os.getpid(), stage)
    if before == "joined" and recording.active:
        recording.active.define("process", left=True)  # a new default group is a new attempt
    if before in ("", "joined"):
        with contextlib.suppress(OSError):
            os.close(os.open(exits.path(_folder, os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666))
        attach.open_ledger(_folder, rank, world_size, stage=stage, **_whereabouts(), **facts)
        watched.claim_rank_variables()  # the script may have set them itself
    elif recording.active:
        recording.seat = (rank, world_size)
        recording.active.define("process", stage=stage, rank=rank, world_size=world_size, **facts)


def _whereabouts() -> dict[str, object]:
    def number(*names: str) -> int | None:
        return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), None)

    return {
        "host": exits.host(),
        "parent": os.getppid(),
        "opened": time.time_ns(),
        "node": number("GROUP_RANK", "NODE_RANK", "SLURM_NODEID"),
        "per_node": number("LOCAL_WORLD_SIZE"),
        "restart": number("TORCHELASTIC_RESTART_COUNT"),
        # Each of torchrun's workers leads a session. Under other launchers, another program may take the seat.
        "only": "TORCHELASTIC_RUN_ID" in os.environ and os.getsid(0) == os.getpid(),
    }


def _spawned(original: Callable[..., Any], function: Any, index: int, *args: Any) -> Any:
    __tracebackhide__ = True
    expect(_folder, index, 0)
    return original(endings.recording_failure(function), index, *args)


def _meeting(
    original: Callable[..., Any], url: str, rank: int = -1, world_size: int = -1, **kwargs: Any
) -> Any:
    __tracebackhide__ = True
    if seat := rendezvous.seat(url, rank, world_size):
        _enter("joining", *seat, address=rendezvous.address(url))
    return original(url, rank, world_size, **kwargs)


def _forming(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if len(args) >= 5:
        world_size, rank, members, backend, store = args[:5]
        if not members and backend != "fake" and 0 <= rank < world_size:
            _count_attempt(rank)
            _enter("joined", rank, world_size, **_ticket(store))
    return original(*args, **kwargs)


def _count_attempt(rank: int) -> None:
    """Not every launcher counts restarts, and torchrun's agents each count only their own failures."""
    global _counted_by
    if _counted_by == os.getpid() or not os.environ.get(faults.VARIABLE):
        return
    _counted_by, restarts = os.getpid(), os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    for attempt in itertools.count(int(restarts) + 1 if restarts.isdecimal() else 1):
        recording.attempt = attempt
        try:
            os.close(
                os.open(
                    os.path.join(_folder, f"rank-{rank}.attempt-{attempt}"), os.O_CREAT | os.O_EXCL, 0o666
                )
            )
        except FileExistsError:
            continue
        except OSError:
            pass
        return


def _ticket(store: Any) -> dict[str, object]:
    """A name for the job that every node agrees on, and an order that needs no clock. Neither call waits."""
    try:
        job = store.compare_set("hangproof/job", "", os.urandom(8).hex()).decode()
        return {"job": job, "ticket": int(store.add("hangproof/tickets", 1))}
    except Exception:
        return {}
