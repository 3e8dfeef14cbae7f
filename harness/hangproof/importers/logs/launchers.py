"""What torchrun, Slurm and other launchers say of a job: its size, and how its processes ended."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator

from hangproof.importers.logs.events import MAX_RANKS, Event, Nodes, Pid, Signalled, Size, Start
from hangproof.importers.logs.headings import rank_in
from hangproof.importers.logs.lines import Line, Speaker
from hangproof.model.logs import End, Exit, Quote, Stop

_ANY = re.compile(
    r"exitcode|local_rank|closing signal|Root Cause|terminated with|run: error|CANCELLED|on signal|death signal|"
    r"OMP_NUM_THREADS env|restart worker|return code|core dumped|ActorDied|^Aborted$|^Killed$|exit code|"
    r"Terminating|Killing|ChildFailed"
)
_FAILED = re.compile(r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,4}) \(pid: (\d{1,9})\)")
_SENDING = re.compile(r"(?:Sending process|Terminating process|Killing subprocess) (\d{1,9})\b")
_SUMMARY_RANK = re.compile(r"\brank +: (\d{1,6}) \(local_rank: (\d{1,4})\)")
_SUMMARY_STATUS = re.compile(r"\bexitcode +: (-?\d{1,3}) \(pid: (\d{1,9})\)")
_SPAWN = re.compile(r"process (\d{1,4}) terminated with (?:signal (SIG\w+)|exit code (\d{1,3}))")
_LIGHTNING = re.compile(
    r"\[rank: (\d{1,6})\] Child process with PID (\d{1,9}) terminated with code (-?\d{1,3})"
)
_DEEPSPEED = re.compile(r"exits with return code = (-?\d{1,3})")
_MPIRUN = re.compile(r"process rank (\d{1,6}) with PID \d+ on node \S+ exited on signal (\d{1,2})")
_SRUN = re.compile(
    r"srun: error: \S+ tasks? ([\d,-]{1,200}): (?:Exited with exit code (\d{1,3})|([A-Z][\w ]+))"
)
_SRUN_SIGNALS = {
    "Killed": -9, "Out Of Memory": -9, "Segmentation fault": -11, "Bus error": -7, "Aborted": -6, "Terminated": -15,
}  # fmt: skip
_STOP = re.compile(r"\*\*\* (?:JOB|STEP) .* CANCELLED AT|Received \S+ death signal")
_START = re.compile(r"Setting OMP_NUM_THREADS env|will restart worker group")
_END = re.compile(r"srun: error|core dumped|ActorDiedError|ChildFailedError|^Aborted$|^Killed$")

_ANY_SIZE = re.compile(r"[Ww]orld|WORLD|[Rr]anks|MEMBER|processes|nodes|NODES|per.node|ank \d+(/| of)")
_WORLD_SIZE = re.compile(
    r"""(?<![\w-])(?<!local\ )(?:dist_)?world[_ ]?size['"]?(?:\ ?[=:]\ ?|\ \.+\ |\ )['"]?(\d{1,6})\b(?!\.\d)
    | MEMBER:\ \d+/(\d{1,6}) | Starting\ with\ (\d{1,6})\ processes | Num\ processes:\ (\d{1,6})
    | (?<!local.)(?<!node.)\brank\ \d+(?:/|\ of\ )(\d{1,6})\b(?![/.]\d)""",
    re.VERBOSE | re.IGNORECASE,
)
_GROUP_SIZE = re.compile(
    r"(?:\bn[Rr]anks |nproc.per.node *[=: ] ?)(\d{1,6})\b|is connected to (\d{1,6}) peer ranks\."
)
_NODES = re.compile(r"(?i)\b(?:slurm_)?(?:nnodes|num_nodes|min_nodes|group_world_size) *[=: ] ?(\d{1,4})\b")
_PID = re.compile(r"(?i)\bpid[ =:]+(\d{1,9})\b")


class LauncherReader:
    def __init__(self) -> None:
        self.in_summary: dict[
            Speaker, tuple[int, int]
        ] = {}  # the rank and local rank of torchrun's latest entry
        self._in_root_cause: set[Speaker] = set()

    def read(self, line: Line) -> list[Event] | None:
        """None if the line is not a launcher's."""
        if not _ANY.search(line.text):
            return None
        speaker, quote, text = line.speaker, line.quote, line.text
        if "Root Cause" in text:
            self._in_root_cause.add(speaker)
            return []
        if found := _SUMMARY_RANK.search(text):
            self.in_summary[speaker] = int(found[1]), int(found[2])
            return []
        if (found := _SUMMARY_STATUS.search(text)) and speaker in self.in_summary:
            (rank, local_rank), is_root = self.in_summary[speaker], speaker in self._in_root_cause
            self._in_root_cause.discard(speaker)
            status, pid = int(found[1]), int(found[2])
            quote = quote._replace(text=f"rank : {rank} (local_rank: {local_rank}) ... {quote.text}")
            entry = Exit(
                quote=quote, rank=rank, local_rank=local_rank, status=status, pid=pid, is_root_cause=is_root
            )
            return [Event(speaker, entry, is_hearsay=True)]
        if found := _SENDING.search(text):
            return [Event(speaker, Signalled(quote=quote, pid=int(found[1])), is_hearsay=True)]
        if exits := list(_exits(speaker, quote, text)):
            return [*exits, Event(speaker, End(quote=quote), is_hearsay=True)]
        if _STOP.search(text):
            return [Event(speaker, Stop(quote=quote, is_time_limit="TIME LIMIT" in text), is_hearsay=True)]
        if _START.search(text):
            return [Event(speaker, Start(quote=quote), is_hearsay=True)]
        return [Event(speaker, End(quote=quote), is_hearsay=True)] if _END.search(text) else None


def _exits(speaker: Speaker, quote: Quote, text: str) -> Iterator[Event]:
    if found := _FAILED.search(text):
        failed = Exit(quote=quote, status=int(found[1]), local_rank=int(found[2]), pid=int(found[3]))
        yield Event(speaker, failed, is_hearsay=True)
    elif found := _SPAWN.search(text):
        status = int(found[3]) if found[3] else -getattr(signal, found[2], signal.SIGTERM)
        yield Event(speaker, Exit(quote=quote, status=status, local_rank=int(found[1])), is_hearsay=True)
    elif found := _LIGHTNING.search(text):
        child = Exit(quote=quote, rank=int(found[1]), pid=int(found[2]), status=int(found[3]))
        yield Event(speaker, child, is_hearsay=True)
    elif found := _DEEPSPEED.search(text):
        yield Event(speaker, Exit(quote=quote, status=int(found[1])), is_hearsay=True)
    elif found := _MPIRUN.search(text):
        yield Event(Speaker(speaker.file, task=int(found[1])), Exit(quote=quote, status=-int(found[2])))
    elif (found := _SRUN.search(text)) and (found[2] or found[3].strip() in _SRUN_SIGNALS):
        ended = Exit(quote=quote, status=int(found[2]) if found[2] else _SRUN_SIGNALS[found[3].strip()])
        for first, last in re.findall(r"(\d{1,5})(?:-(\d{1,5}))?", found[1]):
            for task in range(int(first), min(int(last or first) + 1, MAX_RANKS)):
                yield Event(Speaker(speaker.file, task=task), ended)


def facts_in(line: Line) -> Iterator[Event]:
    """What a line of ordinary output says of the job's size, or of a rank's process."""
    text = line.text
    if _ANY_SIZE.search(text):
        if nodes := _NODES.search(text):
            yield Event(line.speaker, Nodes(quote=line.quote, count=int(nodes[1])))
        if found := _WORLD_SIZE.search(text):
            yield Event(
                line.speaker, Size(quote=line.quote, size=int(found[found.lastindex or 0]), is_of_world=True)
            )
        elif found := _GROUP_SIZE.search(text):
            size = int(found[1]) if found[1] else int(found[2]) + 1
            yield Event(line.speaker, Size(quote=line.quote, size=size, is_of_world=False))
    if (
        ("pid" in text or "PID" in text)
        and (pid := _PID.search(text))
        and (rank := rank_in(text)) is not None
    ):
        yield Event(line.speaker, Pid(quote=line.quote, rank=rank, pid=int(pid[1])), is_hearsay=True)
