"""From process ids to a verdict, and its folder."""

from __future__ import annotations

import shlex
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import psutil

from hangproof.attaching import candidates, injection, jobs, ranks, storing, watching
from hangproof.attaching.injection import Answer
from hangproof.attaching.jobs import Job
from hangproof.attaching.reader import StackReader
from hangproof.importers import fetched_dumps, snapshots
from hangproof.importers.flight_recorder.assembly import Dumps
from hangproof.judge import stack_samples
from hangproof.launch import processes
from hangproof.model import ownership
from hangproof.model.attached import NoDumpReason, NotInjected, Snapshot
from hangproof.model.errors import HangproofError, UsageError
from hangproof.model.frames import Frame
from hangproof.model.verdict import as_json
from hangproof.model.wording import join_words, name_ranks
from hangproof.runs.folder import SOURCES, RunFolder
from hangproof.runs.redaction import without_secrets
from hangproof.runs.sources import SourceStore
from hangproof.session import attached, pages
from hangproof.session.result import Result, write_up

_LONGEST_COMMAND = 100


def attach(pids: Collection[int], inject: bool, out: Path | None) -> Result:
    """`pids` are a job's launchers or its ranks. With none, it is the user's only job."""
    reader = StackReader()
    job = _only_job(jobs.among(candidates.find(pids, reader)), pids)
    first = next(iter(job.ranks.values()))
    _count_as_own_code(first)
    watched = watching.watch(job.ranks, reader)
    if not watched.samples:
        raise HangproofError("the job ended while it was being looked at")
    if (
        not any(sample.main.stack or sample.main.has_run for sample in watched.samples.values())
        and reader.errors
    ):
        raise HangproofError(f"py-spy cannot read the ranks: {next(iter(reader.errors.values()))}")
    exited = tuple(sorted({*job.ranks.keys() - watched.samples.keys(), *_exited(job)}))
    snapshot = Snapshot(
        watched.samples,
        job.world_size,
        job.names,
        exited,
        time.time(),
        round(watched.seconds, 2),
        is_numbered_by_start=job.is_numbered_by_start,
    )
    sources, pid = SourceStore(foreign=True), next(iter(watched.samples.values())).pid
    snapshot = snapshot._replace(edited=tuple(storing.read_sources(sources, _frames_in(snapshot), pid)))

    folder = RunFolder.create(out, Path.cwd())
    try:
        dumps: list[Dumps] = []
        if inject:
            answers = injection.fetch(watched, stack_samples.unsafe_to_inject(snapshot, sources))
            snapshot, dumps = _with_answers(snapshot, answers, sources, folder)
        storing.write_metadata(folder, first)
        return _judge_and_store(snapshot, dumps, sources, folder)
    except OSError as error:
        raise HangproofError(f"cannot write to {folder.path}: {error.strerror}") from None


def _only_job(found: Sequence[Job], pids: Collection[int]) -> Job:
    if len(found) > 1:
        listed = "".join(f"\n  {_describe(job)}" for job in found)
        raise UsageError(f"there are {len(found)} distributed jobs; name the processes of one:{listed}")
    if not found and pids:
        which = f"{'processes' if len(pids) > 1 else 'process'} {join_words(list(map(str, pids)))}"
        raise UsageError(
            f"there is no rank of a torch.distributed job in or below {which}. The tasks of srun are not below it: "
            "run `hangproof attach`, with no pid, on each node"
        )
    if not found:
        raise UsageError(
            "you have no torch.distributed job on this machine. If it is in a container, run this in there"
        )
    return found[0]


def _describe(job: Job) -> str:
    first = next(iter(job.ranks.values()))
    command = shlex.join(without_secrets(first.command[1:], Path(first.cwd)))[:_LONGEST_COMMAND]
    pids = " ".join(str(each.pid) for each in job.ranks.values())
    return (
        f"hangproof attach {pids}   # {name_ranks(job.ranks)} of {job.world_size}, in {first.cwd}: {command}"
    )


def _count_as_own_code(rank: candidates.Candidate) -> None:
    """The program is the user's, also if it is installed."""
    words = rank.command[1:]
    program = next((word for word in words if word in ("-m", "-c") or not word.startswith("-")), "-c")
    if program == "-m" and words[-1] != "-m":
        ownership.run_as_module(words[words.index("-m") + 1])
    elif program.endswith(".py"):
        ownership.run_as_script(str(Path(rank.cwd, program)))


def _exited(job: Job) -> set[int]:
    """The ranks that their launcher no longer has. Only torchrun and `mp.spawn` are known to start all of theirs."""
    number, first = next(iter(job.ranks.items()))
    variables, index = first.variables, ranks.spawn_index(first)
    try:
        siblings = [each for each in psutil.Process(first.parent).children() if processes.is_alive(each.pid)]
    except psutil.Error:
        return set()
    local = [variables.get(name, "") for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    if index is None and "TORCHELASTIC_RUN_ID" in variables and all(map(str.isdecimal, local)):
        if "TORCHELASTIC_RUN_ID" in processes.environment_of(first.parent):  # a wrapper, and not the agent
            return set()
        running = {processes.environment_of(each.pid).get("LOCAL_RANK") for each in siblings}
        start = number - int(local[0])
        gone = {start + n for n in range(min(int(local[1]), job.world_size)) if str(n) not in running}
        return (gone & set(range(job.world_size))) - job.ranks.keys()
    return set(job.spawned) - job.ranks.keys()


def _with_answers(
    snapshot: Snapshot, answers: Mapping[int, Answer], sources: SourceStore, folder: RunFolder
) -> tuple[Snapshot, list[Dumps]]:
    """Store the dumps, and take each rank's number from torch where all have given theirs."""
    numbers = {rank: answer.rank for rank, answer in answers.items() if answer.rank is not None}
    if len(set(numbers.values())) == len(answers):
        size = max(answer.world_size for answer in answers.values())
        exited = snapshot.exited if all(old == new for old, new in numbers.items()) else ()
        exited = tuple(rank for rank in exited if rank < size)
        snapshot = snapshot._replace(world_size=size, exited=exited, is_numbered_by_start=False)
    else:
        numbers = {rank: rank for rank in answers}
    samples, lacking = {}, dict[tuple[NoDumpReason, str], list[int]]()
    # One rank's recorder is empty also if it has yet to make a call.
    is_recording = any(answer.dumps and not answer.reason for answer in answers.values())
    for old, new in sorted(numbers.items(), key=lambda pair: pair[1]):
        answer = answers[old]
        samples[new] = snapshot.ranks[old]._replace(rank=new, handling=answer.handling, groups=answer.groups)
        for backend, dump in answer.dumps.items():
            snapshots.write_dump(folder, backend, new, dump)
        if answer.reason and not (answer.reason == "recorder is off" and is_recording):
            lacking.setdefault((answer.reason, answer.error), []).append(new)
    snapshot, dumps = snapshot._replace(ranks=samples, is_injected=True), []
    try:
        dumps = fetched_dumps.read(snapshots.dumps_in(folder), snapshot, {}, sources)
    except HangproofError as error:
        lacking["failed", str(error)] = list(samples)
    no_dumps = tuple(NotInjected(tuple(own), *why) for why, own in lacking.items())
    return snapshot._replace(no_dumps=no_dumps), dumps


def _judge_and_store(
    snapshot: Snapshot, dumps: list[Dumps], sources: SourceStore, folder: RunFolder
) -> Result:
    frames = _frames_in(snapshot) | fetched_dumps.frames_in(dumps)
    if snapshot.is_injected:
        pid = next(iter(snapshot.ranks.values())).pid
        snapshot = snapshot._replace(edited=tuple(storing.read_sources(sources, frames, pid)))
    result = write_up(attached.judge(snapshot, dumps, sources), folder, new_page=True)
    # Only the rules for dumps read a library's source, and it is slow to parse.
    is_a_part = len(snapshot.ranks) + len(snapshot.exited) < snapshot.world_size
    storing.keep_lines(sources, [frame for frame in frames if not frame.library or (dumps and is_a_part)])
    folder.write(SOURCES, sources.as_json())
    snapshots.write(folder, snapshot, {frame.file: frame.library for frame in frames} if dumps else {})
    folder.write_report(as_json(result.verdict))
    pages.write(result, folder)
    return result


def _frames_in(snapshot: Snapshot) -> set[Frame]:
    stacks = [thread.stack for sample in snapshot.ranks.values() for thread in sample.threads]
    stacks += [sample.handling.stack for sample in snapshot.ranks.values() if sample.handling]
    return {frame for stack in stacks for frame in stack}
