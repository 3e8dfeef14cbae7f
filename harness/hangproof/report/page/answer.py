"""The first screen: the verdict, the user's line in its source, and the fix."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from hangproof.model.findings import Place
from hangproof.model.operations import Raised
from hangproof.model.verdict import Verdict
from hangproof.model.wording import count_of, name_ranks
from hangproof.report import decision
from hangproof.report.causes import words_of
from hangproof.report.notes import describe
from hangproof.report.page.markup import Child, Element, clip, tag
from hangproof.report.page.rank_sets import Sentences
from hangproof.report.page.stacks import Stacks
from hangproof.report.page_model import LINES_AFTER, LINES_BEFORE, PageModel
from hangproof.report.phrases import certainty, name_injection, shortened

_MOST_NOTES = 40


def header(verdict: Verdict, test: str, sentences: Sentences) -> Element:
    about = [
        count_of(verdict.world_size, "rank"),
        verdict.backend,
        count_of(verdict.collectives, "collective") if verdict.collectives else "",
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
        tag("h1", sentences.of(_sentence(verdict.summary))),
        tag("p.quiet", "In ", tag("code", test)) if test else None,
    )


def render(model: PageModel, stacks: Stacks, cwd: str, sentences: Sentences) -> Element | None:
    finding = model.finding
    _, fix, explanation = words_of(finding)
    evidence: list[Element] = [_excerpt(model, place, cwd) for place in finding.places[:1]]
    if found := finding.decision:
        said = [
            f"{_sentence(decision.name_ways(found))}.",
            *decision.name_values(found),
            decision.caveat(found),
        ]
        words = tag(
            "div.card",
            tag("h3", "Where the ranks parted"),
            (tag("p", sentences.of(each)) for each in said if each),
        )
        is_shown = any(place.frame == found.frame for place in finding.places[:1])
        evidence += [words] if is_shown else [_excerpt(model, Place(-1, found.frame), cwd), words]
    if raised := finding.raised:
        evidence.append(tag("div.card.raised", _exceptions(raised, stacks)))
    notes = [name_injection(injection, stacks.cwd) for injection in finding.injections]
    notes += [f"{_sentence(describe(note))}." for note in finding.notes]
    culprits = "Culprits" if finding.culprits[1:] else "Culprit"
    advice: list[Element] = [
        tag(f"div.{style}", tag("h2", title), content)
        for style, title, content, given in (
            ("fix", "Fix", tag("p", sentences.of(_sentence(fix))), fix),
            ("why", "Why", tag("p", sentences.of(explanation)), explanation),
            (
                "why",
                culprits,
                tag("p", sentences.of(_sentence(name_ranks(finding.culprits)))),
                finding.culprits,
            ),
            ("why", "See also", _see_also(model, stacks.cwd), finding.places[1:]),
        )
        if given
    ]
    columns = [tag("div", parts) for parts in (evidence, advice) if parts]
    if notes:
        columns.append(
            tag(
                "ul.notes",
                (tag("li", sentences.of(note)) for note in notes[:_MOST_NOTES]),
                aria_label="Notes",
            )
        )
    return tag("section", columns, id="answer", aria_label="The answer") if columns else None


def _exceptions(raised: Raised, stacks: Stacks) -> Iterator[Element]:
    """In the order in which they were raised, as Python prints them."""
    for number, each in enumerate((*raised.earlier, raised)):
        if raised.earlier:
            yield tag("h3", "That led to" if number else "The first error")
        yield tag("pre", f"{each.type}: {each.message}".removesuffix(": "))
        yield stacks.of(each.stack)


def _excerpt(model: PageModel, place: Place, cwd: str) -> Element:
    file, line = place.frame.file, place.frame.line
    texts = {n: model.sources.text(file, n) for n in range(line - LINES_BEFORE, line + LINES_AFTER + 1)}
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


def _see_also(model: PageModel, cwd: str) -> Element:
    def item(place: Place) -> Element:
        text = (model.sources.text(place.frame.file, place.frame.line) or "").strip()
        return tag("li", _name(place, cwd), tag("code.line", clip(text, 200)) if text else None)

    return tag("ul.places", map(item, model.finding.places[1:]))


def _name(place: Place, cwd: str) -> Iterator[Child]:
    rank, frame = place
    yield tag("b", f"{shortened(frame.file, cwd)}:{frame.line}")
    yield tag("span.quiet", f" in {frame.function}{f', rank {rank}' if rank >= 0 else ''}")


def _sentence(text: str) -> str:
    """A name from the code, such as all_reduce, keeps its case."""
    return text[:1].upper() + text[1:] if text.partition(" ")[0].isalpha() else text
