"""Keep users' text as text: it must not drive a terminal, or a CI runner that reads the log."""

from __future__ import annotations

import re

# Controls, and what reorders or breaks a line, or cannot be encoded.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_WORKFLOW_COMMAND = re.compile(r"^([^\S\n]*):(?=:)|#(?=#\[)", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")


def printable(text: str) -> str:
    """The text with its control characters, and whatever GitHub would take for a command, escaped."""
    text = without_controls(text)
    return _WORKFLOW_COMMAND.sub(lambda match: rf"{match[1] or ''}\x{ord(match[0][-1]):x}", text)


def without_controls(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def encodable(text: str, encoding: str | None) -> str:
    """The text with escapes for the characters that a stream's encoding lacks."""
    return text.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")


def as_last_seen(output: str) -> str:
    """A job's output without its colours, and with each progress bar in its last state."""
    lines = _COLOUR.sub("", output).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)
