"""Judge a job by what it printed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from hangproof.importers.logs import assembly
from hangproof.judge.attempts import Judged
from hangproof.judge.logs.diagnose import diagnose_log, threads_of
from hangproof.model.frames import Stack, user_frames
from hangproof.model.history import History, RankLog
from hangproof.model.logs import Exit, Failure, JobLog, Stacks
from hangproof.model.notes import AboutLog
from hangproof.runs.sources import SourceStore

_MOST_SOURCE_FILES = 50


def judge(paths: Sequence[Path]) -> Judged:
    log, quoted, notes = assembly.read(paths)
    history = History(_ranks_of(log), _sources(log, quoted))
    return Judged(history, diagnose_log(log, history).with_notes(*map(AboutLog, notes)))


def _ranks_of(log: JobLog) -> dict[int, RankLog]:
    """A log has no calls. It may have a rank's backend, exit status and stacks."""
    ranks = {rank: RankLog(rank, absent=True) for rank in range(log.world_size)}
    ranks[0].used = {wait.backend for wait in log.waits}
    for message in log.messages:
        if message.rank is not None and isinstance(message, Exit):
            ranks[message.rank].exit_code = message.status
        elif message.rank is not None and isinstance(message, Stacks):
            ranks[message.rank].stacks, ranks[message.rank].absent = threads_of(message), False
    return ranks


def _sources(log: JobLog, quoted: Mapping[tuple[str, int], str]) -> SourceStore:
    """The files on this machine, but for those whose lines are not the ones that the log quotes."""
    stacks: list[Stack] = [wait.stack for wait in log.waits]
    for message in log.messages:
        stacks += message.threads if isinstance(message, Stacks) else []
        stacks += [message.raised.stack] if isinstance(message, Failure) and message.is_fatal else []
        stacks += [message.stack] if isinstance(message, Exit) else []
    files = list(dict.fromkeys(frame.file for stack in set(stacks) for frame in user_frames(stack)))
    here, sources = SourceStore(foreign=True), SourceStore(foreign=True)
    here.read_files(files[:_MOST_SOURCE_FILES])
    other = {
        file for (file, line), text in quoted.items() if (here.text(file, line) or "").strip()[:200] != text
    }
    sources.add(
        {"file": file, "line": line, "text": text} for (file, line), text in quoted.items() if file in other
    )
    sources.read_files(file for file in files[:_MOST_SOURCE_FILES] if file not in other)
    return sources
