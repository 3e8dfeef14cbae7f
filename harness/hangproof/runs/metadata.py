"""What the supervisor adds to a run folder, so that the run can be judged again."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hangproof.ledger import plain_files, records
from hangproof.ledger.reader import Reader
from hangproof.model.errors import HangproofError
from hangproof.model.faults import Fault, parse_all
from hangproof.model.history import History
from hangproof.model.job import Job
from hangproof.runs import setting
from hangproof.runs.folder import RUN, RunFolder


@dataclass(frozen=True)
class Description:
    """`run.json`. Early folders of format 1 have only the backend and the faults."""

    backend: str | None = None
    faults: tuple[Fault, ...] = ()
    cwd: str = ""
    test: str = ""
    replay: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)


def describe(folder: RunFolder, job: Job, seeds: Sequence[str] = (), **facts: object) -> None:
    asked = {"backend": job.backend, "faults": [fault.spec for fault in job.faults]}
    facts |= {"hash_seeds": list(seeds)} if seeds else {}
    folder.write(RUN, {"format": records.FORMAT, **asked, **setting.of(job, seeds), **facts})


def correct_versions(folder: RunFolder, attempts: Sequence[History]) -> None:
    """A watched job shows only by its frames which Python it ran."""
    calls = (log.calls[0] for history in attempts for log in history.ranks.values() if log.calls)
    if versions := setting.versions_behind(frame.file for call in calls for frame in call.site.stack):
        with contextlib.suppress(OSError, ValueError):
            folder.write(RUN, {**plain_files.read_json(folder.path / RUN), "versions": versions})


def read_description(folder: RunFolder) -> Description:
    path = folder.path / RUN
    try:
        stored = plain_files.read_json(path)
        return Description(
            stored["backend"] and str(stored["backend"]),
            parse_all(stored.get("faults", ())),
            str(stored.get("cwd") or ""),
            str(stored.get("test") or ""),
            str(stored.get("replay") or ""),
            _texts(stored.get("environment", {})),
            _texts(stored.get("versions", {})),
        )
    except FileNotFoundError:  # the disk was full
        return Description()
    except OSError as error:
        raise HangproofError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise HangproofError(f"{path} is damaged") from None


def shrink(stem: str) -> None:
    """Cut off the unused part of a ring. Its process must be dead."""
    with contextlib.suppress(OSError):
        if (length := Reader(stem).length()) < records.CAPACITY:
            os.truncate(stem + records.RECORDS, length * records.RECORD.size)


def fault_times(stem: str) -> list[float]:
    """When each fault fired, by the clock that also dates the rank's calls."""
    try:
        data = plain_files.read(stem + records.RECORDS, records.CAPACITY * records.RECORD.size)
    except OSError:
        return []
    ring = records.RECORD.iter_unpack(data[: len(data) - len(data) % records.RECORD.size])
    return [record[7] for record in sorted(record for record in ring if record[1] == records.FAULT)]


def _texts(mapping: dict[Any, Any]) -> dict[str, str]:
    return {str(name): str(value) for name, value in mapping.items()}
