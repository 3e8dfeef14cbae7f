"""What a supervisor knows and the ledgers cannot: who is alive, the stacks, and why it stopped.

A supervisor writes this whole, by renaming, and only after the records that it names are on the disk.
So another machine can read it over NFS, and needs no clock in common.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args, get_type_hints

from hangproof.ledger import plain_files, records
from hangproof.ledger.records import decode_stack
from hangproof.model.diagnosis import Ending
from hangproof.model.errors import HangproofError
from hangproof.model.frames import Stack
from hangproof.model.history import ThreadStack
from hangproof.runs.folder import RunFolder

NODE = "node.json"


class Fate(NamedTuple):
    """Of one ledger's process."""

    records: int | None = None  # how many to read; None for all that there are
    gone: bool = False
    exit_code: int | None = None
    stopped_at: float = 0.0
    stacks: tuple[ThreadStack, ...] = ()
    gap: str = ""
    signals: tuple[int, ...] | None = None  # None for all that its file has


@dataclass
class NodeState:
    fates: dict[str, Fate] = field(default_factory=dict)  # by the ledger's name
    ending: Ending | None = None
    jobs: list[str] = field(default_factory=list)  # names by which other nodes know that they belong here
    peers: list[str] = field(default_factory=list)  # the folders of those that do
    beats: int = 0  # grows while the supervisor lives
    work: int = 0  # grows while its ranks use CPU or do I/O
    looks: int = 0  # times that stacks were taken. Peers keep up with the highest
    bystanders: list[Stack] = field(default_factory=list)
    sources: list[dict[str, Any]] = field(default_factory=list)

    @property
    def tokens(self) -> set[str]:
        """The names that a job's store gave. The others are addresses, which a later job may use again."""
        return {name for name in self.jobs if not name.startswith("@")}

    def save(self, folder: RunFolder) -> None:
        fates = {name: fate._asdict() for name, fate in self.fates.items()}
        ending = self.ending and self.ending._asdict()
        folder.write(NODE, {"format": records.FORMAT, **vars(self), "fates": fates, "ending": ending})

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
                {str(name): _fate(**fate) for name, fate in stored["fates"].items()},
                stored["ending"] and _ending(**stored["ending"]),
                [str(job) for job in stored["jobs"]],
                [os.path.basename(peer) for peer in stored["peers"]],
                int(stored["beats"]),
                int(stored["work"]),
                int(stored["looks"]),
                [decode_stack(stack) for stack in stored["bystanders"]],
                list(stored["sources"]),
            )
        except FileNotFoundError:
            return None
        except OSError as error:
            raise HangproofError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            raise HangproofError(f"{path} is damaged") from None


def _fate(
    records: Any, gone: Any, exit_code: Any, stopped_at: Any, stacks: Any, gap: Any, signals: Any
) -> Fate:
    threads = tuple(ThreadStack(decode_stack(stack), str(thread)) for stack, thread in stacks)
    return Fate(
        _number(records),
        bool(gone),
        _number(exit_code),
        float(stopped_at),
        threads,
        str(gap),
        tuple(map(int, signals)),
    )


def _ending(reason: Any, seconds: Any, signal: Any, status: Any) -> Ending:
    if reason not in get_args(get_type_hints(Ending)["reason"]):
        raise ValueError(reason)
    return Ending(reason, float(seconds), int(signal), _number(status))


def _number(value: Any) -> int | None:
    return None if value is None else int(value)
