"""Work out whose each message is. A wrong rank is worse than none, so each way is used only if nothing contradicts it.

A log numbers a process in up to four ways: its rank, its rank within a group, its local rank, and its task.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from hangproof.importers.logs.events import MAX_RANKS, Event, Nodes, Pid, Signalled, Size, Start
from hangproof.importers.logs.lines import Speaker
from hangproof.model.logs import DEFAULT_GROUP, Exit, Stacks, Wait

_IN_NAME = re.compile(r"(?i)(?<!node.)(?<!node)(?<!local.)rank[-_ =]?(\d{1,5})(?!\d)[^/]*(?:/[^/]*)?$")
_USUAL_NODE = 8  # ranks


class RankFinder:
    def __init__(self, events: Sequence[Event], speakers: Iterable[Speaker]) -> None:
        self._heard: dict[Speaker, set[int]] = defaultdict(
            set
        )  # by process or node, whichever the prefixes tell
        self._offsets: dict[Speaker, set[int]] = defaultdict(set)  # by node: a rank less its local rank
        self._local: dict[Speaker, set[int]] = defaultdict(set)
        self._pids: dict[Speaker, set[int]] = defaultdict(set)  # those that the node's launcher names
        self._launches: dict[Speaker, int] = defaultdict(int)
        self._by_pid: dict[int, set[int]] = defaultdict(set)
        self._groups: dict[str, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
        self._voices: dict[tuple[str, int], set[Speaker]] = defaultdict(set)
        self._crowded: set[Speaker] = set()  # nodes that have several ranks
        self._tasks: set[int] = set()
        for speaker in (*speakers, *(event.speaker for event in events)):
            self._learn_speaker(speaker)
        for event in events:
            self._learn(event)
        sizes = [event.message for event in events if isinstance(event.message, Size)]
        self.stated_size = max((s.size for s in sizes if s.is_of_world and s.size <= MAX_RANKS), default=0)
        seen = [rank for ranks in (*self._heard.values(), *self._by_pid.values()) for rank in ranks]
        seen += [rank for _, rank in self._voices] + [s.size - 1 for s in sizes if s.size <= MAX_RANKS]
        seen += [max(self._offsets.get(node) or {0}) + self.count_on(node) - 1 for node in self._launches]
        firsts = {offset for offsets in self._offsets.values() for offset in offsets}
        seen += [max(firsts) + math.gcd(*firsts) - 1] if 0 in firsts else []  # nodes are of one size
        nodes = max((e.message.count for e in events if isinstance(e.message, Nodes)), default=1)
        seen += [min(nodes * self.count_on(node), MAX_RANKS) - 1 for node in self._launches]
        self.size = max(seen, default=0) + 1  # at least
        self._crowded |= {process.node for process, ranks in self._heard.items() if len(ranks) > 1}
        self.are_tasks_ranks = (
            not self._launches
            and all(node.task is None for node in self._crowded)
            and all(ranks == {s.task} for s, ranks in self._heard.items() if s.task is not None)
            and 2 * max(self._tasks, default=0) + 2 > self.size
        )
        for event in events:
            group_rank = event.message.group_rank
            if (
                group_rank is not None
                and not event.is_hearsay
                and (rank := self.of_speaker(event.speaker)) is not None
            ):
                self._groups[event.message.group][group_rank].add(rank)
        self._whole = {group: self._is_whole(group) for group in {group for group, _ in self._voices}}

    def of(self, event: Event) -> int | None:
        message = event.message
        if message.rank is not None:
            return message.rank
        pid = message.pid if isinstance(message, Exit | Stacks) else 0
        if len(by_pid := self._by_pid.get(pid, ())) == 1 and event.speaker.rank is None:
            return min(by_pid)
        if isinstance(message, Exit) and message.local_rank is not None:
            return self._of_local(event.speaker.node, message.local_rank)
        rank = None if event.is_hearsay else self.of_speaker(event.speaker)
        if rank is None and message.group_rank is not None:
            return self._in_group(message.group, message.group_rank)
        return rank

    def of_speaker(self, speaker: Speaker) -> int | None:
        if speaker.rank is not None:
            return speaker.rank
        heard, node = self._heard.get(speaker, set()), speaker.node
        is_alone = node not in self._crowded and node not in self._launches
        if len(heard) == 1 and (speaker.local_rank is not None or (is_alone and speaker.label)):
            return min(heard)
        if speaker.local_rank is not None:
            return self._of_local(node, speaker.local_rank)
        if speaker.task is not None:
            return speaker.task if self.are_tasks_ranks else None
        named = _IN_NAME.search(speaker.file)
        return (
            int(named[1]) if named and is_alone and not speaker.label and heard <= {int(named[1])} else None
        )

    def on_node(self, node: Speaker) -> range:
        """The ranks that the node's launcher speaks of, if it is the only one to write there."""
        first = self._of_local(node, 0) if self._launches.get(node) == 1 else None
        return range(0) if first is None else range(first, first + self.count_on(node))

    def count_on(self, node: Speaker) -> int:
        """At least. A launcher names no rank that had already finished."""
        named = len(self._pids.get(node, ())) if self._launches.get(node, 0) == 1 else 0
        return max(named, max(self._local.get(node, ()), default=-1) + 1)

    def _learn_speaker(self, speaker: Speaker) -> None:
        if speaker.task is not None:
            self._tasks.add(speaker.task)
        if speaker.local_rank is not None:
            self._local[speaker.node].add(speaker.local_rank)
        if speaker.rank is not None:
            self._heard[speaker._replace(rank=None)].add(speaker.rank)
            if speaker.local_rank is not None:
                self._offsets[speaker.node].add(speaker.rank - speaker.local_rank)

    def _learn(self, event: Event) -> None:
        message, node = event.message, event.speaker.node
        if isinstance(message, Pid | Exit) and message.pid and message.rank is not None:
            self._by_pid[message.pid].add(message.rank)
        if isinstance(message, Signalled | Start):
            self._launches[node] += 0
            self._pids[node].update([message.pid] if isinstance(message, Signalled) else [])
        elif isinstance(message, Exit) and message.local_rank is not None:
            self._launches[node] += (
                message.rank is None
            )  # torchrun prints one `failed` line, and then a summary
            self._local[node].add(message.local_rank)
            self._pids[node].add(message.pid)
            if message.rank is not None:
                self._offsets[node].add(message.rank - message.local_rank)
        elif message.group_rank is not None:
            speaks = isinstance(message, Wait) and not event.is_hearsay and not event.is_repeat
            self._voices[message.group, message.group_rank].update([event.speaker] if speaks else [])

    def _of_local(self, node: Speaker, local_rank: int) -> int | None:
        offsets, count = self._offsets.get(node, set()), self.count_on(node)
        if offsets or self._launches.get(node, 0) > 1:
            is_clear = len(offsets) == 1 and min(offsets) >= 0 and self._launches.get(node, 0) < 2
            return min(offsets) + local_rank if is_clear else None
        heard = self._heard.get(node, set())
        is_counted = self._launches.get(node) == 1 and len(self._pids[node]) > 1
        if is_counted and self.size > count and (self.size % count == 0 or min(heard, default=0) >= count):
            blocks = {rank // count for rank in heard}
            return blocks.pop() * count + local_rank if len(blocks) == 1 else None
        has_other_nodes = any(other[1:] != node[1:] for other in self._local) or len(self._launches) > 1
        is_one_node = self.size <= max(count, _USUAL_NODE) and not has_other_nodes and not node.task
        return local_rank if is_one_node else None

    def _is_whole(self, group: str) -> bool:
        """Whether the group numbers its ranks as the job does. One with over half of them is taken to have all."""
        voices = {rank: speakers for (name, rank), speakers in self._voices.items() if name == group}
        agrees = all(ranks == {group_rank} for group_rank, ranks in self._groups[group].items())
        is_one = all(len({speaker[1:] for speaker in speakers}) < 2 for speakers in voices.values())
        return agrees and is_one and (2 * max(voices) + 2 > self.size or self.size == 2)

    def _in_group(self, group: str, group_rank: int) -> int | None:
        if group == DEFAULT_GROUP or self._whole.get(group):
            return group_rank
        return member_at(self._groups[group], group_rank) if group and not group.startswith("#") else None


def member_at(known: Mapping[int, set[int]], group_rank: int) -> int | None:
    """The rank of a group's member, from those of others. Frameworks space a group's ranks evenly."""
    if group_rank in known:
        return min(known[group_rank]) if len(known[group_rank]) == 1 else None
    pairs = sorted((place, min(ranks)) for place, ranks in known.items())
    if len(pairs) < 2:
        return None
    (first, start), (last, end) = pairs[0], pairs[-1]
    step = (end - start) // (last - first)
    is_even = step > 0 and all(known[place] == {start + (place - first) * step} for place in known)
    rank = start + (group_rank - first) * step
    return rank if is_even and rank >= 0 else None
