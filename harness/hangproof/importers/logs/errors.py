"""Tell an error that is a rank's own from one that only says that a peer went away or did not come."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hangproof.importers.logs.events import Event, Size
from hangproof.importers.logs.lines import Speaker
from hangproof.model.frames import Stack, last_user_index
from hangproof.model.logs import DEFAULT_GROUP, RENDEZVOUS, Absence, End, Failure, Quote, Stacks, Stop, Wait
from hangproof.model.operations import Raised

_OF_TORCH = re.compile(
    r"[Gg]loo|NCCL|nccl|monitoredBarrier|TCPStore|store based barrier|keys: |clients joined|c10d|Dist\w+Error|"
    r"Socket Timeout|socket has|pair closure|Operation timed out!|Timed out waiting \d+ms|: Connection \w+ by peer"
)
_LOST_PEER = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|Socket (unexpectedly )?closed|remote process exit|"
    r"ncclRemoteError|[Ff]ailed to (recv|send)|communicator was aborted|successfully reached monitoredBarrier|"
    r"Stop_waiting response"
)
_TIMEOUT = re.compile(r"[Tt]imed out|[Tt]imeout|failed to pass monitoredBarrier")
_SOME_PEER = re.compile(
    r"NCCL [Ee]rror|/gloo/|DistNetworkError|DDP expects same model|peer GPU memory|"
    r"Monitored Barrier encountered error"
)
_BAD_ARGUMENT = re.compile(
    r"(?i)CUDA error|must |expect|invalid|support|requires|not been initialized|No backend|twice|cannot use|bind"
)
_GARBAGE = re.compile(r"EOFError|UnpicklingError|1EB|size calculation overflowed|negative dimension")
_SIZE_MISMATCH = re.compile(r"op\.preamble\.length <= op\.nbytes")
_FINGERPRINT = re.compile(
    r"Rank (?P<rank>\d{1,6}) is running (?:inconsistent )?collective: CollectiveFingerPrint\("
    r"(?:SequenceNumber=(?P<seq>\d{1,20}),? ?)?OpType=(?P<op>\w+)"
    r"(?:, TensorShape=\[(?P<shape>[\d, ]*)\], TensorDtypes=\[?(?P<dtype>\w+))?"
)
_OWN_FAULT = re.compile(
    r"out of memory|Duplicate GPU|illegal memory|device-side assert|launch timed out|[Aa]ddress already in use"
)
_NAMED = (
    re.compile(r"Ranks? (\d[\d, ]*) failed to pass monitoredBarrier"),
    re.compile(r"retrieving ncclUniqueId from \[(0)\].*key '[^:']*'.*(?:[Ww]ait timeout|Socket Timeout)"),
    re.compile(r"wait timeout after \d+ms, keys: /default_pg/0//?cpu//?0/(?:rank_)?(\d{1,6})$"),
)
_SETTING_UP = re.compile(r"\[(\d{1,6})\] is setting up NCCL")
_JOINED = re.compile(r"\d+/(\d{1,6}) clients joined|\(world_size=(\d{1,6}), (?:worker_count|num_workers)")
_OF_A_LAUNCHER = re.compile(
    r"(ChildFailed|CalledProcess|RayActor|ActorDied|ActorUnavailable|RayTask|TrainingFailed|WorkerGroup)Error|"
    r"Process(Raised|Exited)Exception"
)
_NO_RENDEZVOUS = re.compile(r"Rendezvous(Timeout|Connection)Error|Dist(Store|Network)Error|TimeoutError")
_AFTER_A_STOP = re.compile(r"killed by signal: (Terminated|Aborted|Interrupt)")
_C10D = ("distributed/distributed_c10d.py", "distributed/rendezvous.py")
_LAUNCHER_FILES = ("distributed/launcher/api.py", "distributed/run.py")


def events_of(speaker: Speaker, chain: Sequence[tuple[Raised, Quote]], is_fatal: bool) -> Iterator[Event]:
    """What a traceback says. `chain` has its exceptions, each raised while the one before it was handled."""
    last, quote = chain[-1]
    waits = [_wait_of(*link) for link in chain]
    if last.type.endswith("CheckpointException"):
        return  # every rank raises it, and then quotes the traceback of the one that failed
    if "SignalException" in last.type:
        yield Event(speaker, Stop(quote=quote))
    elif _OF_A_LAUNCHER.search(last.type) or any(f.file.endswith(_LAUNCHER_FILES) for f in last.stack):
        yield Event(speaker, End(quote=quote))
        if _NO_RENDEZVOUS.search(last.type):
            yield Event(speaker, Wait(quote=quote, ending="timeout", op=RENDEZVOUS), is_hearsay=True)
    elif last.type in ("KeyboardInterrupt", "SystemExit") or _AFTER_A_STOP.search(last.message):
        yield Event(speaker, Stacks(quote=chain[0][1], threads=(chain[0][0].stack,)))
    elif waits[0]:
        yield Event(speaker, waits[0])
        yield from absences(speaker, chain[0][1], chain[0][0].message)
        if joined := _JOINED.search(last.message):
            yield Event(speaker, Size(quote=quote, size=int(joined[1] or joined[2]), is_of_world=True))
        for other in list(_FINGERPRINT.finditer(chain[0][0].message))[1:]:
            if waits[0].group_rank == speaker.rank:  # so the group numbers its ranks as the job does
                yield Event(speaker, _fingerprint(chain[0][1], other), is_hearsay=True)
    else:
        raised, quote = [link for link, wait in zip(chain, waits, strict=True) if not wait][-1]
        yield Event(speaker, Failure(quote=quote, raised=raised, is_fatal=is_fatal, then_waited=any(waits)))


def wait_in(quote: Quote, text: str, is_in_a_collective: bool = False) -> Wait | None:
    """The wait that this error ended, if it is about the rank's peers."""
    backend = "nccl" if "NCCL" in text else "gloo" if "gloo" in text.lower() else ""
    if own := _FINGERPRINT.search(text):
        return _fingerprint(quote, own)
    if _SIZE_MISMATCH.search(text):
        return Wait(quote=quote, ending="mismatch", backend="gloo")
    if _OWN_FAULT.search(text) or not (is_in_a_collective or _OF_TORCH.search(text)):
        return None
    if _LOST_PEER.search(text):
        return Wait(quote=quote, ending="lost peer", backend=backend)
    return Wait(quote=quote, ending="timeout", backend=backend) if _TIMEOUT.search(text) else None


def absences(speaker: Speaker, quote: Quote, text: str) -> Iterator[Event]:
    """The ranks that an error says did not come. Both kinds of message number them within a group."""
    for named in filter(None, (pattern.search(text) for pattern in _NAMED)):
        setting_up = _SETTING_UP.search(text)
        own = (
            int(setting_up[1]) if setting_up else 0
        )  # a monitored barrier is checked by the group's first rank
        if "/default_pg/" in named[0] or speaker.rank in (own, None):
            group = DEFAULT_GROUP if "/default_pg/" in named[0] or speaker.rank == own else ""
            for rank in re.findall(r"\d{1,6}", named[1]):
                yield Event(speaker, Absence(quote=quote, group=group, group_rank=int(rank)), is_hearsay=True)


def _wait_of(raised: Raised, quote: Quote) -> Wait | None:
    stack, text = raised.stack, f"{raised.type}: {raised.message}"
    is_of_torch = "RuntimeError" in raised.type or "Dist" in raised.type
    is_in_c10d = bool(stack) and stack[-1].file.endswith(_C10D)
    # A timeout of the job's own, such as a download's, may speak of a store or a socket too.
    is_candidate = is_of_torch or is_in_c10d or "/gloo/" in text or "NCCL" in text
    op = _op_of(stack)
    wait = wait_in(quote, text, bool(op) and stack[-1].library == "torch") if is_candidate else None
    # Where a collective raises an error that is not known here, a peer is the likelier cause.
    is_unknown = is_in_c10d and not _BAD_ARGUMENT.search(raised.message)
    if wait is None and not _OWN_FAULT.search(text):
        if "object" in op and _GARBAGE.search(text):
            wait = Wait(quote=quote, ending="mismatch")  # it took another collective's bytes for a pickle
        elif is_of_torch and (is_unknown or not raised.message or _SOME_PEER.search(text)):
            wait = Wait(quote=quote, ending="error")
    if wait and wait.group_rank is None and (setting_up := _SETTING_UP.search(text)):
        wait = replace(wait, group_rank=int(setting_up[1]))
    return wait and replace(wait, op=wait.op or op, stack=stack)


def _fingerprint(quote: Quote, found: re.Match[str]) -> Wait:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL compares each call with the peers' before it makes it."""
    size = f"[{found['shape']}] of {found['dtype']}" if found["dtype"] else ""
    seq = int(found["seq"]) if found["seq"] else None
    return Wait(
        quote=quote, ending="mismatch", group_rank=int(found["rank"]), op=found["op"], seq=seq, size=size
    )


def _op_of(stack: Stack) -> str:
    """The function of torch.distributed that the stack is in, or else the one that the user called."""
    below = stack[last_user_index(stack) + 1 :]
    in_c10d = [frame.function for frame in below if frame.file.endswith(_C10D)]
    if in_c10d:
        return in_c10d[0]
    if any(frame.function == "backward" for frame in below):
        return "backward"
    if any(frame.file.endswith("distributed/_functional_collectives.py") for frame in below):
        return "functional collective"
    in_ddp = [frame.function for frame in below if frame.file.endswith("nn/parallel/distributed.py")]
    if in_ddp[:1] == ["__init__"]:
        return "DDP's constructor"
    return "DDP's forward" if in_ddp and below[-1].file.endswith("nn/parallel/distributed.py") else ""
