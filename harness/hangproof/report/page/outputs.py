"""The end of each rank's output. Ranks that wrote the same share it."""

from __future__ import annotations

import html
from collections.abc import Sequence
from pathlib import Path

from hangproof.report.escaping import as_last_seen, without_controls
from hangproof.report.page.markup import Element, clip, section, tag, verbatim
from hangproof.report.page.phrases import some_ranks
from hangproof.report.page_model import PageModel
from hangproof.runs.folder import RunFolder

_TOTAL_BYTES = 1_000_000
_MOST_BYTES = 64_000
_MOST_OUTPUTS = 1100
_FAVOURED = 4  # culprits whose output is not cut to make room for the rest
_STREAMS = ("stdout", "stderr")


def render(model: PageModel, nodes: Sequence[RunFolder]) -> Element:
    culprits = model.finding.culprits[:_FAVOURED]
    ranks = [None, *sorted(model.ranks, key=lambda rank: rank not in culprits)[:_MOST_OUTPUTS]]
    files = {
        rank: [
            (stream, file)
            for node in nodes
            for stream in _STREAMS
            if _size(file := node.output(rank, stream))
        ]
        for rank in ranks
    }
    share = min(_TOTAL_BYTES // max(sum(map(len, files.values())), 1), _MOST_BYTES)
    alike: dict[tuple[tuple[str, str], ...], list[int | None]] = {}
    for rank, own in files.items():
        size = max(share, _MOST_BYTES // 2) if rank in culprits else share
        if texts := tuple((stream, _tail(file, size)) for stream, file in own):
            alike.setdefault(texts, []).append(rank)
    if not alike:
        kept = any(node.output(rank, "stdout").exists() for node in nodes for rank in (None, 0))
        reason = "The job printed nothing." if kept else "The job's output was not kept with this record."
        return section("output", "Output", tag("p.quiet", reason))
    shown = [_entry(writers, texts, len(alike) <= 2) for texts, writers in alike.items()]
    if len(shown) > 8:
        shown[6:] = [tag("details", tag("summary", f"{len(shown) - 6:,} more"), tag("div", shown[6:]))]
    if unshown := len(model.ranks) + 1 - len(ranks):
        shown.append(tag("p.quiet", f"The output of {unshown:,} more ranks is only in the run folder."))
    return section("output", "Output", tag("div.card", shown))


def _entry(writers: list[int | None], texts: tuple[tuple[str, str], ...], is_open: bool) -> Element:
    name = some_ranks(rank for rank in writers if rank is not None) if None not in writers else "the command"
    last = texts[-1][1].rstrip().rpartition("\n")[2]
    return tag(
        "details",
        tag("summary", tag("b", name), tag("span", clip(last, 40))),
        ([tag("h3", stream), verbatim("pre", text)] for stream, text in texts),
        open="" if is_open else None,
    )


def _size(file: Path) -> int:
    try:
        return file.stat().st_size if file.is_file() and not file.is_symlink() else 0
    except OSError:
        return 0


def _tail(file: Path, size: int) -> str:
    """At most `size` bytes of the page, however much escaping adds."""
    try:
        with file.open("rb") as log:
            skipped = log.seek(max(_size(file) - 4 * size, 0))
            whole = without_controls(as_last_seen(log.read(4 * size).decode(errors="replace")))
    except OSError as error:
        return f"({error.strerror})"
    text = whole[-size:]
    while (escaped := len(html.escape(text, quote=False).encode())) > size:
        text = text[len(text) - len(text) * size // escaped :]
    return f"(the start is in {file.name})\n{text}" if skipped or text != whole else text
