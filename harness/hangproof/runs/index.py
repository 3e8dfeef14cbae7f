"""Every ledger in the run folders of one job, sorted into attempts as they appear."""

from __future__ import annotations

import os
from collections.abc import Callable

from hangproof.runs.attempt import Attempt
from hangproof.runs.folder import RunFolder
from hangproof.runs.identity import RankIdentity, group_into_attempts, read_identity, world_size_of
from hangproof.runs.node import NodeState, ProcessStatus
from hangproof.runs.sources import SourceStore


class LedgerIndex:
    def __init__(self, foreign: bool = False) -> None:
        self.sources = SourceStore(foreign)
        self.nodes: dict[str, NodeState] = {}  # by folder
        self.identities: dict[str, RankIdentity] = {}  # by stem
        self.attempts: list[Attempt] = []  # oldest first
        self.unreadable: set[str] = set()  # ledgers without a header, as a full disk leaves them
        self._final: set[str] = set()  # ledgers whose identities cannot change any more

    def expect(self, world_size: int) -> None:
        """Begin an attempt whose ranks are known to exist, with or without ledgers."""
        self.attempts.append(Attempt(world_size, self.sources))
        for log in self.attempts[-1].history.ranks.values():
            log.absent = False

    def discover(self, folder: RunFolder, is_gone: Callable[[RankIdentity], bool]) -> None:
        """Take in a folder's new ledgers, and those whose processes have learnt more about themselves."""
        changed = False
        for stem in folder.ledger_stems():
            if stem in self._final:
                continue
            known = self.identities.get(stem)
            was_gone = known is not None and is_gone(known)
            identity = read_identity(stem, str(folder.path))
            if identity is None:
                self.unreadable.add(stem)
                continue
            self.unreadable.discard(stem)
            changed |= identity != known
            self.identities[stem] = identity
            if was_gone or identity.stage == "joined":
                self._final.add(stem)
        if changed:
            self._regroup()

    def has_final_identities(self, count: int | None) -> bool:
        """Whether this many ledgers have said all that they will about their processes."""
        return len(self._final) == count

    def stored_status(self, identity: RankIdentity) -> ProcessStatus:
        """A rank's status as its own supervisor last saved it."""
        return self.nodes[identity.folder].statuses.get(identity.name, ProcessStatus(records=0))

    def lost_nodes(self) -> set[str]:
        """The folders of the nodes that another has found silent, and that never stored an ending."""
        names = {name for node in self.nodes.values() for name in node.lost}
        return {
            path for path, node in self.nodes.items() if os.path.basename(path) in names and not node.ending
        }

    def forget(self, attempt: Attempt) -> None:
        self.attempts.remove(attempt)
        for member in attempt.members.values():
            self._final.add(member.stem)
            self.identities.pop(member.stem, None)

    def _regroup(self) -> None:
        before, self.attempts = self.attempts, []
        for members in group_into_attempts(self.identities.values()):
            same = (attempt for attempt in before if attempt.can_become(members))
            self.attempts.append(next(same, None) or Attempt(world_size_of(members), self.sources))
            self.attempts[-1].set_members(members)
