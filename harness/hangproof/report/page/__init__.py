"""The report as one HTML file that needs no network. Only a call's details and the search need JavaScript."""

from __future__ import annotations

import base64
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from hangproof.model.causes import InLog
from hangproof.model.verdict import Verdict
from hangproof.report.page import answer, evidence, log_lines, lookup, outputs, waits
from hangproof.report.page.markup import Element, clip, facts, section, serialise, tag, verbatim
from hangproof.report.page.rank_sets import Sentences
from hangproof.report.page.stacks import Stacks
from hangproof.report.page.timeline import Timeline
from hangproof.report.page_model import PageModel
from hangproof.report.phrases import shortened
from hangproof.runs.folder import PAGE_MARK, RunFolder
from hangproof.runs.metadata import RunMetadata

_LONGEST_COMMAND = 20_000
_MOST_FACTS = 40
_ASSETS = ("page.css", "page.js", "lookup.js")


def render(model: PageModel, verdict: Verdict, described: RunMetadata, nodes: Sequence[RunFolder]) -> str:
    # Where the code is not below the working folder, only the first line gets its whole path.
    outside = [site.file for site in verdict.sites[:1] if shortened(site.file, described.cwd) == site.file]
    stacks = Stacks(model, os.path.dirname(outside[0]) if outside else described.cwd)
    pictures = [part for part in (waits.render(model), stacks.merged()) if part is not None]
    found, sentences = model.finding.evidence, Sentences(model.finding)
    # A log has no calls for a timeline, and is itself the output.
    in_log = found.found if isinstance(found, InLog) else None
    main = tag(
        f"main.{verdict.outcome}",
        answer.header(verdict, described.test, sentences),
        answer.render(model, stacks, described.cwd, sentences),
        evidence.render(model.finding),
        log_lines.render(in_log) if in_log else Timeline(model, stacks).render(),
        lookup.render(model, stacks),
        tag("div.pair", pictures) if pictures else None,
        None if in_log else outputs.render(model, nodes),
        _setting(described),
    )
    style, *scripts = ((Path(__file__).parent / name).read_text("utf-8") for name in _ASSETS)
    script = "".join(scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'; img-src data:"
    title = tag("title", clip(f"{verdict.outcome.upper()}: {verdict.summary}", 200))
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">{PAGE_MARK}'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"{serialise(title)}<style>{style}</style></head>\n"
        f"<body>{serialise(main)}<script>{script}</script></body></html>\n"
    )


def _setting(described: RunMetadata) -> Element | None:
    tables = {"Versions": described.versions, "Environment": described.environment}
    parts: list[Element] = []
    if described.replay:
        parts.append(verbatim("pre.command", described.replay[:_LONGEST_COMMAND]))
        parts.append(tag("p.quiet", "Started in ", tag("code", described.cwd)))
    for title, table in tables.items():
        pairs = [(clip(name, 80), clip(value, 200)) for name, value in table.items()][:_MOST_FACTS]
        parts += [tag("h3", title), facts(pairs)] if pairs else []
    return section("replay", "Replay and versions", tag("div.card", parts)) if parts else None
