"""What the supervisor adds to a run folder, so that the run can be judged again."""

from __future__ import annotations

import contextlib
import os

from hangproof.ledger import records
from hangproof.ledger.folder import RUN, RunFolder
from hangproof.ledger.reader import Reader
from hangproof.model.job import Job, WatchedJob


def describe(folder: RunFolder, job: Job | WatchedJob, **facts: object) -> None:
    asked = {"backend": job.backend, "faults": [fault.spec for fault in job.faults]}
    folder.write(RUN, {"format": records.FORMAT, **asked, **facts})


def shrink(stem: str) -> None:
    """Cut off the unused part of a ring. Its process must be dead."""
    with contextlib.suppress(OSError):
        if (length := Reader(stem).length()) < records.CAPACITY:
            os.truncate(stem + records.RECORDS, length * records.RECORD.size)
