"""Small tables of what each set of ranks did: its way to its call, the weights that it holds, how late it is."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from string import ascii_uppercase

from hangproof.model.causes import Diverged, Drifted, OnStacks
from hangproof.model.findings import Finding
from hangproof.model.notes import SlowRanks
from hangproof.report import attached, decision
from hangproof.report.page import rank_sets
from hangproof.report.page.markup import Element, clip, section, tag
from hangproof.report.phrases import name_call, name_duration, place_of

_MOST_ROWS = 16
Row = tuple[Sequence[int], Sequence[str]]  # ranks, and what is said of them


def render(finding: Finding) -> list[Element]:
    parts = []
    match finding.evidence:
        case Diverged() as found if found.call.site.stack and (chains := decision.chains(found))[1:]:
            parts.append(_table("chains", "How each rank got to its call", chains))
        case OnStacks(found=on_stacks) if on_stacks.sets:
            parts.append(_table("chains", "What the stacks show", attached.chains(on_stacks)))
        case Drifted(parameter=parameter, sets=sets, step=step):
            # Only checksums are compared, so a letter stands for each value.
            rows = [
                (ranks, [f"value {letter}"]) for ranks, letter in zip(sets, ascii_uppercase, strict=False)
            ]
            when = f"after optimizer step {step}" if step else "before the first optimizer step"
            parts.append(
                _table("drift", f"Who holds the same {clip(parameter, 100)}, {when}", rows, len(sets))
            )
        case _:
            pass
    if slow := [rank for note in finding.notes if isinstance(note, SlowRanks) for rank in note.ranks]:
        late = [
            (
                [call.rank],
                [
                    f"about {name_duration(usually_by)} late to {name_call(call)} {place_of(call.site.stack)}",
                    f"{name_duration(seconds)} of {name_duration(out_of)} ({seconds / out_of:.0%})",
                ],
            )
            for call, usually_by, seconds, out_of in slow
        ]
        parts.append(_table("slow", "Slow ranks, and how long the others waited", late))
    return parts


def _table(name: str, title: str, rows: Iterable[Row], total: int = 0) -> Element:
    listed = list(rows)
    items = [
        tag("li", tag("b", rank_sets.label(ranks)), (tag("code", clip(cell, 400)) for cell in cells if cell))
        for ranks, cells in listed[:_MOST_ROWS]
    ]
    more = max(total, len(listed)) - len(items)
    return section(
        name, title, tag("ul.card.sides", items), tag("p.quiet", f"And {more:,} more.") if more else None
    )
