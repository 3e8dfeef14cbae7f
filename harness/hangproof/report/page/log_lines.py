"""The lines of a log that the verdict rests on."""

from __future__ import annotations

import os

from hangproof.model.logs import Found
from hangproof.report.logs import name_cited
from hangproof.report.page.markup import Element, section, tag


def render(found: Found) -> Element | None:
    folders = {os.path.dirname(cited.quote.file) for cited in found.cited}
    folder = os.path.commonpath(list(folders)) if all(map(os.path.isabs, folders)) and folders else ""
    quotes = [[tag("h3", name_cited(cited, folder)), tag("pre", cited.quote.text)] for cited in found.cited]
    return section("log", "In the log", tag("div.card", quotes)) if quotes else None
