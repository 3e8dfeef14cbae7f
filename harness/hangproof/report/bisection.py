"""A bisection as text and JSON."""

from __future__ import annotations

import textwrap
from typing import Any

from hangproof.model.upgrades import Bisection, Result
from hangproof.model.verdict import REPORT_FORMAT
from hangproof.model.wording import count_of, join_words
from hangproof.report.matrix import cell_text


def releases_found(count: int, start: str, end: str) -> str:
    return f"{count_of(count, 'release')} between {start} and {end}"


def release_tried(package: str, version: str, result: Result) -> str:
    reason = "" if result.conclusive else f": {result.summary}"
    return f"{package} {version}: {cell_text(result)}{reason}"


def as_text(found: Bisection) -> str:
    package, start, end, tried, boundary = found
    if boundary is None:
        results = f"{tried[start]}, and {tried[end]}"
        parts = [f"{package} {start} and {end} do not differ: {results}. No release can be named."]
        shown = [end]
    else:
        same, changed, stepped_over = boundary
        results = f"{tried[changed]}, where {same} gives {tried[same]}"
        parts = [f"{package} {changed} is the first release that differs: {results}."]
        if stepped_over:
            listed = join_words([f"{version} ({cell_text(tried[version])})" for version in stepped_over])
            parts.append(f"The change may also have come with {listed}, which had to be stepped over.")
        shown = [same, changed]
    for version in shown:
        if (result := tried[version]).failed:
            report = result.verdict.get("report", result.summary)
            parts.append(f"On {version}:\n{textwrap.indent(report, '  ')}")
    return "\n\n".join(parts)


def as_json(found: Bisection) -> dict[str, Any]:
    """`report.json`: the verdict on the release that is named, or else on the last, and the search."""
    boundary = found.boundary
    named = found.tried[boundary.first_changed if boundary else found.end]
    return {
        "format": REPORT_FORMAT,
        **_outcome(named),
        "culprit_ranks": [],
        **named.verdict,
        "package": found.package,
        "first_changed": boundary and boundary.first_changed,
        "last_unchanged": boundary and boundary.last_same,
        "stepped_over": boundary.stepped_over if boundary else [],
        "tried": [
            {"version": version, **_outcome(result), "run_dir": result.verdict.get("run_dir")}
            for version, result in found.tried.items()
        ],
        "report": as_text(found),
    }


def _outcome(result: Result) -> dict[str, str | None]:
    return {"outcome": result.outcome, "cause": result.cause, "summary": result.summary}
