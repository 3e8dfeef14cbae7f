"""All that the replay tests use of hangproof's internals."""

from hangproof.judge.proofs import matching, wait_graph
from hangproof.model.ending import Ending
from hangproof.runs import loading
from hangproof.runs.folder import RunFolder
from hangproof.runs.index import LedgerIndex
from hangproof.runs.node import ProcessStatus
from hangproof.session import result, stored


def explain(folder):
    """The verdict of a whole stored run."""
    return stored.explain([folder]).verdict


class PartialRun:
    """A stored run of one attempt, read a little at a time, as a supervisor reads a running job."""

    def __init__(self, folder):
        self._index = index = LedgerIndex(foreign=True)
        loading.open_node(index, RunFolder(folder), [])
        (self._attempt,) = index.attempts

    def read(self, records, exited):
        """Read the first `records[rank]` records of each ledger. The ranks in `exited` have ended with status 0."""

        def status_of(process):
            gone = process.rank in exited
            return ProcessStatus(records[process.rank], gone, 0 if gone else None)

        self._attempt.read(status_of)

    def finding(self):
        """Read the rest, and judge it."""
        self._attempt.read(self._index.stored_status)
        return result.judge_run(self._index, [self._attempt], Ending("unknown"), None, []).finding

    def proofs(self):
        """The mismatches and the endless waits in what has been read."""
        return [*matching.mismatches(self._attempt.history), *wait_graph.endless_waits(self._attempt.history)]
