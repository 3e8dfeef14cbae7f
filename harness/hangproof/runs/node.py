"""`node.json`: what a supervisor knows and the ledgers cannot. Who is alive, the stacks, and why it stopped.

A supervisor writes this whole, by renaming, and only after the records that it names are on the disk.
So another machine can read it over NFS, and needs no clock in common.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from hangproof.ledger import plain_files, records
from hangproof.ledger.records import decode_stack
from hangproof.model.ending import Ending, Reason
from hangproof.model.errors import HangproofError
from hangproof.model.frames import Stack
from hangproof.model.history import ThreadCheck, ThreadStack
from hangproof.runs.folder import RunFolder

NODE = "node.json"


class ProcessStatus(NamedTuple):
    """The state of one ledger's process."""

    records: int | None = None  # how many to read; None for all that there are
    gone: bool = False
    exit_code: int | None = None
    stopped_at: float = 0.0  # when its launcher told it to stop
    stacks: tuple[ThreadStack, ...] = ()
    gap: str = ""
    signals: tuple[int, ...] | None = None  # None for all that its file has
    thread_check: ThreadCheck | None = None
    ended_for: Ending | None = None  # why we killed it, for its launcher to start it again


@dataclass
class NodeState:
    statuses: dict[str, ProcessStatus] = field(default_factory=dict)  # by the ledger's name
    ending: Ending | None = None
    jobs: list[str] = field(default_factory=list)  # names by which other nodes know that they belong here
    peers: list[str] = field(default_factory=list)  # the folders of those that do
    lost: list[str] = field(default_factory=list)  # those of the peers that had gone silent at the verdict
    heartbeat: int = 0  # grows while the supervisor lives
    work: int = 0  # grows while its ranks use CPU or do I/O
    stack_dumps: int = 0  # times that stacks were taken. Peers keep up with the highest
    other_stacks: list[Stack] = field(default_factory=list)  # of its processes that are no ranks
    sources: list[dict[str, Any]] = field(default_factory=list)

    @property
    def store_names(self) -> set[str]:
        """The names that a job's store gave. The others are addresses, which a later job may use again."""
        return {name for name in self.jobs if not name.startswith("@")}

    def save(self, folder: RunFolder) -> None:
        content = {
            "format": records.FORMAT,
            "fates": {name: status._asdict() for name, status in self.statuses.items()},
            "ending": self.ending and self.ending._asdict(),
            "jobs": self.jobs,
            "peers": self.peers,
            "lost": self.lost,
            "beats": self.heartbeat,
            "work": self.work,
            "looks": self.stack_dumps,
            "bystanders": self.other_stacks,
            "sources": self.sources,
        }
        folder.write(NODE, content)

    @classmethod
    def load(cls, folder: RunFolder) -> NodeState | None:
        """None if the supervisor has written none."""
        path = folder.path / NODE
        try:
            stored = plain_files.read_json(path)
            if stored["format"] != records.FORMAT:
                raise HangproofError(
                    f"{path} has format {stored['format']}; this hangproof reads {records.FORMAT}"
                )
            return cls(
                statuses={str(name): _status(status) for name, status in stored["fates"].items()},
                ending=_ending(stored["ending"]) if stored["ending"] else None,
                jobs=[str(job) for job in stored["jobs"]],
                peers=[os.path.basename(peer) for peer in stored["peers"]],
                lost=[str(name) for name in stored.get("lost", ())],
                heartbeat=int(stored["beats"]),
                work=int(stored["work"]),
                stack_dumps=int(stored["looks"]),
                other_stacks=[decode_stack(stack) for stack in stored["bystanders"]],
                sources=list(stored["sources"]),
            )
        except FileNotFoundError:
            return None
        except OSError as error:
            raise HangproofError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            raise HangproofError(f"{path} is damaged") from None

    @classmethod
    def load_if_readable(cls, folder: RunFolder) -> NodeState | None:
        """For another node's folder. On NFS, a file that has just been replaced can be stale."""
        try:
            return cls.load(folder)
        except HangproofError:
            return None


def _status(stored: dict[str, Any]) -> ProcessStatus:
    check, ended_for = stored.get("thread_check"), stored.get("ended_for")
    return ProcessStatus(
        records=_number(stored["records"]),
        gone=bool(stored["gone"]),
        exit_code=_number(stored["exit_code"]),
        stopped_at=float(stored["stopped_at"]),
        stacks=tuple(ThreadStack(decode_stack(stack), str(thread)) for stack, thread in stored["stacks"]),
        gap=str(stored["gap"]),
        signals=tuple(map(int, stored["signals"])),
        thread_check=ThreadCheck(int(check[0]), tuple(map(int, check[1]))) if check else None,
        ended_for=_ending(dict(zip(Ending._fields, ended_for, strict=True))) if ended_for else None,
    )


def _ending(stored: dict[str, Any]) -> Ending:
    if stored["reason"] not in get_args(Reason):
        raise ValueError(stored["reason"])
    return Ending(
        stored["reason"], float(stored["seconds"]), int(stored["signal"]), _number(stored["status"])
    )


def _number(value: Any) -> int | None:
    return None if value is None else int(value)
