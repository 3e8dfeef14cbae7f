"""The first screen: the verdict, the user's line in its source, and the fix."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from hangproof.model.diagnosis import Place
from hangproof.model.verdict import Verdict
from hangproof.model.wording import count_of, name_ranks
from hangproof.report.page.markup import Child, Element, clip, tag
from hangproof.report.page.stacks import Stacks
from hangproof.report.scene import LINES_AFTER, LINES_BEFORE, Scene
from hangproof.report.text import certainty, name_injection, shortened

_MOST_NOTES = 40


def header(verdict: Verdict, test: str) -> Element:
    about = [
        count_of(verdict.world_size, "rank"),
        verdict.backend,
        count_of(verdict.collectives, "collective"),
    ]
    return tag(
        "header",
        tag(
            "p.status",
            tag("strong.outcome", verdict.outcome.upper()),
            tag("span.certainty", sure) if (sure := certainty(verdict.outcome, verdict.certain)) else None,
            tag("code", str(verdict.cause)) if verdict.cause else None,
            tag("span.quiet", " · ".join(filter(None, about))),
        ),
        tag("h1", _sentence(verdict.summary)),
        tag("p.quiet", "In ", tag("code", test)) if test else None,
    )


def render(scene: Scene, stacks: Stacks, cwd: str) -> Element | None:
    diagnosis = scene.diagnosis
    evidence: list[Element] = [_excerpt(scene, place, cwd) for place in diagnosis.places[:1]]
    if raised := diagnosis.raised:
        message = f"{raised.type}: {raised.message}".removesuffix(": ")
        evidence.append(tag("div.card.raised", tag("pre", message), stacks.of(raised.stack)))
    notes = [name_injection(injection, stacks.cwd) for injection in diagnosis.injections]
    notes += [f"{_sentence(note)}." for note in diagnosis.notes]
    culprits = "Culprits" if diagnosis.culprits[1:] else "Culprit"
    advice: list[Element] = [
        tag(f"div.{style}", tag("h2", title), content)
        for style, title, content, given in (
            ("fix", "Fix", tag("p", _sentence(diagnosis.fix)), diagnosis.fix),
            ("why", "Why", tag("p", diagnosis.explanation), diagnosis.explanation),
            ("why", culprits, tag("p", _sentence(name_ranks(diagnosis.culprits))), diagnosis.culprits),
            ("why", "See also", _see_also(scene, stacks.cwd), diagnosis.places[1:]),
        )
        if given
    ]
    columns = [tag("div", parts) for parts in (evidence, advice) if parts]
    if notes:
        columns.append(tag("ul.notes", (tag("li", note) for note in notes[:_MOST_NOTES]), aria_label="Notes"))
    return tag("section", columns, id="answer", aria_label="The answer") if columns else None


def _excerpt(scene: Scene, place: Place, cwd: str) -> Element:
    file, line = place.frame.file, place.frame.line
    texts = {n: scene.sources.text(file, n) for n in range(line - LINES_BEFORE, line + LINES_AFTER + 1)}
    known = {number: text for number, text in texts.items() if text is not None}
    filled = [number for number, text in known.items() if text.strip()]
    known = {number: text for number, text in known.items() if filled and filled[0] <= number <= filled[-1]}
    code = textwrap.dedent("\n".join(known.values())).split("\n")
    lines = [
        tag(
            "mark" if n == line else "div",
            tag("span.number", f"{'▶ ' * (n == line)}{n}"),
            tag("code", clip(text, 400)),
        )
        for n, text in zip(known, code, strict=False)
    ]
    return tag(
        "figure.card.source",
        tag("figcaption", _name(place, cwd)),
        tag("div.lines", lines) if lines else tag("p.quiet", "The source of this file is not in the record."),
    )


def _see_also(scene: Scene, cwd: str) -> Element:
    def item(place: Place) -> Element:
        text = (scene.sources.text(place.frame.file, place.frame.line) or "").strip()
        return tag("li", _name(place, cwd), tag("code.line", clip(text, 200)) if text else None)

    return tag("ul.places", map(item, scene.diagnosis.places[1:]))


def _name(place: Place, cwd: str) -> Iterator[Child]:
    rank, frame = place
    yield tag("b", f"{shortened(frame.file, cwd)}:{frame.line}")
    yield tag("span.quiet", f" in {frame.function}{f', rank {rank}' if rank >= 0 else ''}")


def _sentence(text: str) -> str:
    """A name from the code, such as all_reduce, keeps its case."""
    return text[:1].upper() + text[1:] if text.partition(" ")[0].isalpha() else text
