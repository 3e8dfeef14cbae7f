"""On a GPU, a backward pass runs on a thread of autograd's. So in a dump its calls lack the user's frames."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import dropwhile, pairwise, takewhile

from hangproof.importers.flight_recorder.dump import Dump
from hangproof.importers.flight_recorder.entry import STARTERS, Entry
from hangproof.model.frames import Frame, Stack
from hangproof.model.history import CallSite
from hangproof.model.source import Sources

_CALLS_BACKWARD = re.compile(r"[^#]*\.backward\(")
_DEFINITION = re.compile(r"\s*(async def|def|class) |if __name__")
_NEAR = 40  # lines
_ENGINE = Frame("/torch/autograd/graph.py", 0, "_engine_run_backward", "torch")


def give_stacks(dumps: Mapping[int, Dump], main_stacks: Mapping[int, Stack], sources: Sources) -> None:
    """Give those calls the stack of a rank that is in `backward` now, or else the best that stands for it."""
    if not any(entry.kind.is_in_backward for dump in dumps.values() for entry in dump.entries):
        return
    stacks = {
        rank: tuple(dropwhile(lambda f: f.library in STARTERS, own)) for rank, own in main_stacks.items()
    }
    in_backward = {rank: own for rank, own in stacks.items() if own and own[-1].function == _ENGINE.function}
    in_source = _in_the_source(set(stacks.values()), sources)
    shared = next(iter(in_backward.values()), ()) or in_source or _after_the_previous_call(dumps)
    for rank, dump in dumps.items():
        kinds = {id(entry.kind): entry.kind for entry in dump.entries if entry.kind.is_in_backward}
        outer = in_backward.get(rank) or shared
        sites = {
            kind.site: CallSite(outer + (kind.site.stack if kind.site.stack[0].line else ()))
            for kind in kinds.values()
        }
        placed = {key: kind._replace(site=sites[kind.site]) for key, kind in kinds.items()}
        dump.entries = [entry._replace(kind=placed.get(id(entry.kind), entry.kind)) for entry in dump.entries]


def _in_the_source(stacks: Collection[Stack], sources: Sources) -> Stack:
    """A host runs ahead of its GPU. If the functions that the ranks are in call `backward` once, it was there."""
    found: dict[Frame, Stack] = {}
    for stack in sorted(stacks):
        for depth, frame in enumerate(stack):
            for line, text in [] if frame.library else _lines_of_the_function(frame, sources):
                if _CALLS_BACKWARD.match(text):
                    found.setdefault(frame._replace(line=line), stack[:depth])
    return next((*outer, frame, _ENGINE) for frame, outer in found.items()) if len(found) == 1 else ()


def _lines_of_the_function(frame: Frame, sources: Sources) -> Iterator[tuple[int, str]]:
    """Those near the frame's own, up to the next definition each way."""
    for lines in (range(frame.line, frame.line - _NEAR, -1), range(frame.line + 1, frame.line + _NEAR)):
        texts = ((line, sources.text(frame.file, line) or "") for line in lines)
        yield from takewhile(lambda each: not _DEFINITION.match(each[1]), texts)


def _after_the_previous_call(dumps: Mapping[int, Dump]) -> Stack:
    """The frames of the call that most often comes before. None counts as the user's, as their lines are not these."""
    pairs = (pair for dump in dumps.values() for pair in pairwise(dump.entries))
    before = Counter(one.kind.site for one, other in pairs if _starts_a_pass(one, other)).most_common(1)
    stack = before[0][0].stack if before else ()
    outer = (frame._replace(library=frame.library or "torch") for frame in stack if frame.line)
    return (*outer, _ENGINE)


def _starts_a_pass(previous: Entry, entry: Entry) -> bool:
    return entry.kind.is_in_backward and not previous.kind.is_in_backward
