"""The end of each rank's output. Ranks that wrote the same share it."""

from __future__ import annotations

import html
from collections.abc import Sequence
from pathlib import Path

from hangproof.ledger import output
from hangproof.model.wording import name_ranks
from hangproof.report.escaping import as_last_seen, without_controls
from hangproof.report.page import rank_sets
from hangproof.report.page.markup import Element, clip, section, tag, verbatim
from hangproof.report.page_model import PageModel
from hangproof.runs.folder import RunFolder

_TOTAL_BYTES = 1_000_000
_MOST_BYTES = 64_000
_MOST_OUTPUTS = 1100
_FAVOURED = 4  # culprits whose output is not cut to make room for the rest
_STREAMS = ("stdout", "stderr")
_FROM_PYTHON = "What Python wrote to stdout and stderr"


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
    if not any(files.values()):  # the job had the user's own streams
        rings = {rank: Path(model.ranks[rank].output_file) for rank in ranks if rank is not None}
        files = {rank: [(_FROM_PYTHON, file)] for rank, file in rings.items() if _size(file)}
    share = min(_TOTAL_BYTES // max(sum(map(len, files.values())), 1), _MOST_BYTES)
    alike: dict[tuple[tuple[str, str], ...], list[int | None]] = {}
    for rank, own in files.items():
        size = max(share, _MOST_BYTES // 2) if rank in culprits else share
        if texts := tuple((stream, text) for stream, file in own if (text := _tail(file, size))):
            alike.setdefault(texts, []).append(rank)
    if not alike:
        kept = any(node.output(rank, "stdout").exists() for node in nodes for rank in (None, 0))
        reason = "The job printed nothing." if kept else "The job's output was not kept with this record."
        if not kept and any(files.values()):
            reason = (
                "The ranks printed nothing from Python. What native code and the launcher print is not kept."
            )
        return section("output", "Output", tag("p.quiet", reason))
    shown = [_entry(writers, texts, len(alike) <= 2) for texts, writers in alike.items()]
    if len(shown) > 8:
        shown[6:] = [tag("details", tag("summary", f"{len(shown) - 6:,} more"), tag("div", shown[6:]))]
    if unshown := len(model.ranks) + 1 - len(ranks):
        shown.append(tag("p.quiet", f"The output of {unshown:,} more ranks is only in the run folder."))
    return section("output", "Output", tag("div.card", shown))


def _entry(writers: list[int | None], texts: tuple[tuple[str, str], ...], is_open: bool) -> Element:
    ranks = [rank for rank in writers if rank is not None]
    name = "the command" if None in writers else rank_sets.some_ranks(ranks)
    last = texts[-1][1].rstrip().rpartition("\n")[2]
    entry = tag(
        "details",
        tag("summary", tag("b", name), tag("span", clip(last, 40))),
        tag("p", rank_sets.named(ranks)) if ranks and name != name_ranks(ranks) else None,
        ([tag("h3", stream), verbatim("pre", text)] for stream, text in texts),
        open="" if is_open else None,
    )
    return rank_sets.of_ranks(entry, ranks)


def _size(file: Path) -> int:
    try:
        return file.stat().st_size if file.is_file() and not file.is_symlink() else 0
    except OSError:
        return 0


def _tail(file: Path, size: int) -> str:
    """At most `size` bytes of the page, however much escaping adds."""
    try:
        data, is_all = _read_end(file, 4 * size)
    except OSError as error:
        return f"({error.strerror})"
    whole = without_controls(as_last_seen(data.decode(errors="replace")))
    text = whole[-size:]
    while (escaped := len(html.escape(text, quote=False).encode())) > size:
        text = text[len(text) - len(text) * size // escaped :]
    start = "was not kept" if file.suffix == output.SUFFIX else f"is in {file.name}"
    return text if is_all and text == whole else f"(the start {start})\n{text}"


def _read_end(file: Path, size: int) -> tuple[bytes, bool]:
    """The end of a log or of a rank's ring, and whether that is all of it."""
    with file.open("rb") as log:
        if file.suffix == output.SUFFIX:
            data, is_all = output.decode(log.read(2 * output.SIZE))
            return data[-size:], is_all and len(data) <= size
        skipped = log.seek(max(_size(file) - size, 0))
        return log.read(size), not skipped
