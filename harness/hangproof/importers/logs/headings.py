"""A stack or a logged traceback often has its rank only in the line above it."""

from __future__ import annotations

import re

from hangproof.importers.logs.events import MAX_RANKS
from hangproof.importers.logs.lines import Line, Speaker

_RANK = re.compile(r"(?i)(?<!local[_ -])(?<!node[_ -])(?<![a-z_])rank[ =:_]{0,3}(\d{1,6})\b")
_LOCAL_RANK = re.compile(r"(?i)local[_ -]rank[ =:_]{0,3}(\d{1,4})\b")
_RANKS = re.compile(r"(?i)\branks[ =:]{1,3}(\d{1,5}(?:(?:-|, ?|,? and )\d{1,5})+)")
# A rank's ordinary output may be there by chance.
_OF_A_STACK = re.compile(
    r"(?i)^\s*[=#*$>-]|:$|stack|dump|py-spy|\bpid\b|^\W*(local.)?ranks?[\d\W]*(\(.*\))?$"
)
_OF_A_TRACEBACK = re.compile(r"(?i)error|exception|fail|caught|crash")
_NEAR = 3  # lines


def author_of(line: Line, above: Line | None) -> Speaker:
    """Whose a stack or a traceback is that starts at this line."""
    heading = _heading(line, above)
    if (rank := rank_in(heading)) is not None:
        return line.speaker._replace(rank=rank)
    local = _LOCAL_RANK.search(heading)
    return line.speaker._replace(local_rank=int(local[1])) if local else line.speaker


def sharers_of(line: Line, above: Line | None) -> list[int]:
    """The ranks of a heading such as `ranks 0-2 and 5:`, for a stack that is shown once for all of them."""
    listed = _RANKS.search(_heading(line, above))
    spans = re.findall(r"(\d+)(?:-(\d+))?", listed[1]) if listed else []
    return [
        rank for first, last in spans for rank in range(int(first), min(int(last or first) + 1, MAX_RANKS))
    ]


def rank_in(text: str) -> int | None:
    """The one rank that a line names."""
    ranks = set(_RANK.findall(text))
    return int(ranks.pop()) if len(ranks) == 1 else None


def _heading(line: Line, above: Line | None) -> str:
    if above is None or line.speaker.rank is not None or line.number - above.number > _NEAR:
        return ""
    text = above.tag + above.text[:300]
    if ("ank" not in text and "ANK" not in text) or above.speaker._replace(rank=None) != line.speaker:
        return ""
    sign = _OF_A_TRACEBACK if "Traceback" in line.text else _OF_A_STACK
    return text if sign.search(above.text[:300]) else ""
