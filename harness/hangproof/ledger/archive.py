"""What the supervisor adds to a run folder, so that the run can be judged again."""

from __future__ import annotations

import os

from hangproof.ledger import records
from hangproof.ledger.folder import RUN, RunFolder
from hangproof.ledger.run import RunRecord
from hangproof.model.diagnosis import Ending

ENDING = "ending.json"


def describe(folder: RunFolder, **facts: object) -> None:
    folder.write(RUN, {"format": records.FORMAT, **facts})


def store_ending(folder: RunFolder, record: RunRecord, ending: Ending) -> None:
    """The state at the moment of the verdict. Ranks may write more as they are stopped."""
    logs = record.history.ranks
    ledgers = {
        os.path.basename(reader.stem): {
            "records": reader.position,
            "gone": logs[rank].gone,
            "exit_code": logs[rank].exit_code,
            "signals": logs[rank].signals,
            "stacks": [entry._asdict() for entry in logs[rank].stacks],
        }
        for rank, reader in record.readers.items()
    }
    folder.write(ENDING, {**ending._asdict(), "ledgers": ledgers, "sources": record.sources.as_json()})


def shrink(record: RunRecord) -> None:
    """Cut off the unused part of each ring. The ranks must be dead."""
    record.refresh()
    for reader in record.readers.values():
        if reader.position < records.CAPACITY and not reader.gap:
            os.truncate(reader.stem + records.RECORDS, reader.position * records.RECORD.size)
