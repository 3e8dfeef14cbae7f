"""Results that a team commits, for later runs to be compared with. docs/upgrades.md has the format."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from packaging.utils import canonicalize_name
from packaging.version import Version

from hangproof.model.choices import check_choice
from hangproof.model.errors import UsageError
from hangproof.model.upgrades import OUTCOMES, SKIPPED, Result, Versions
from hangproof.upgrades import files
from hangproof.upgrades.versions import release

FORMAT = 1
# Strings and the parser's own comments are matched only so that a # inside them is left alone.
_HASH_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*"?|//.*|/\*(?s:.*?)(?:\*/|\Z)|(#.*)')
_MERGE_MARKER = re.compile(r"^(<{7}|={7}|>{7})", re.MULTILINE)
_T = TypeVar("_T")
_SPELLINGS = {"passed": "pass", "failed": "fail", "hangs": "hang", "skip": SKIPPED}
_RESULT = re.compile(r"([^\s(]*)\s*(?:\(([^()]*)\))?")


class _StoredFormat(msgspec.Struct):
    format: int | str


class _StoredBaseline(msgspec.Struct):
    environments: list[Any]


class _StoredEntry(msgspec.Struct):
    # Entries and their values are validated one by one, as msgspec's errors do not name a dict's key.
    versions: dict[str, Any]
    results: dict[str, Any]


@dataclass
class Entry:
    """The results on one set of releases."""

    versions: dict[str, str]
    results: dict[str, Result]


@dataclass
class Baseline:
    entries: list[Entry]

    def result(self, name: str, versions: Versions) -> Result | None:
        """A row's result on these releases; or else on the newest that are older; or else on the oldest."""
        entries = [entry for entry in self.entries if name in entry.results]
        counted = sorted(versions.keys() - {"python"})

        def order(of: Versions) -> list[Version]:
            return [release(of.get(package, versions[package])) for package in counted]

        def nearness(entry: Entry) -> tuple[list[Version], bool]:
            return order(entry.versions), entry.versions == versions

        ours = order(versions)
        older = [e for e in entries if all(a <= b for a, b in zip(order(e.versions), ours, strict=True))]
        nearest = max(reversed(older), key=nearness) if older else min(entries, key=nearness, default=None)
        return nearest.results[name] if nearest else None

    def add(self, versions: Versions, results: Mapping[str, Result]) -> None:
        """Add a run's results. A row that did not run keeps the result that it had."""
        kept = {name: r for name, r in results.items() if r.conclusive or r.outcome == "inconclusive"}
        same = next((entry for entry in self.entries if entry.versions == versions), None)
        if same:
            same.results |= kept
        elif kept:
            self.entries.append(Entry(dict(versions), kept))


def load(path: Path) -> Baseline:
    return parse(files.read_text(path, "baseline"), str(path))


def open_for_saving(path: Path) -> Baseline:
    """The baseline to add to. A file that cannot be read as one is an error, so it is never overwritten."""
    files.check_writable(path)
    return load(path) if os.path.exists(path) and os.path.getsize(path) else Baseline([])


def save(path: Path, columns: Iterable[tuple[Versions, Mapping[str, Result]]]) -> None:
    baseline = open_for_saving(path)
    for versions, results in columns:
        baseline.add(versions, results)
    files.write_text(path, as_text(baseline))


def as_text(baseline: Baseline) -> str:
    environments = [
        {
            "versions": entry.versions,
            "results": {name: str(entry.results[name]) for name in sorted(entry.results)},
        }
        for entry in baseline.entries
    ]
    return json.dumps({"format": FORMAT, "environments": environments}, indent=2, ensure_ascii=False) + "\n"


def parse(text: str, name: str) -> Baseline:
    """Read JSON that may have comments and trailing commas. `name` is the file's, for errors."""
    import jsonyx.allow  # here, as the catalogue imports this module and has no use for it

    # jsonyx knows only // and /* */ comments.
    text = _HASH_COMMENT.sub(lambda match: "" if match[1] else match[0], text)
    allowed = jsonyx.allow.COMMENTS | jsonyx.allow.TRAILING_COMMA | jsonyx.allow.SURROGATES
    # Numbers stay text, as a release that is typed without quotes may end in 0.
    hooks: dict[str, Any] = {"float": str, "int": str, "object": _without_conflicts}
    try:
        return from_json(jsonyx.loads(text, allow=allowed, hooks=hooks))
    except jsonyx.JSONSyntaxError as error:
        place, reason = f"line {error.lineno}, column {error.colno}", error.msg.lower()
        if marker := _MERGE_MARKER.search(text):
            line = text.count("\n", 0, marker.start()) + 1
            place, reason = f"line {line}, column 1", "a merge conflict is unresolved"
        raise UsageError(f"the baseline {name} is damaged at {place}: {reason}") from None
    except RecursionError:
        raise UsageError(f"the baseline {name} is damaged: it is nested too deeply") from None
    except UsageError as error:
        raise UsageError(f"cannot use the baseline {name}: {error}") from None


def from_json(stored: object) -> Baseline:
    if not isinstance(stored, dict) or not {"format", "environments"} & stored.keys():
        raise UsageError('it has no "format" and no "environments", so it is some other file')
    stored_format = _validated(stored, _StoredFormat, "at the top level").format
    if str(stored_format) != str(FORMAT):
        raise UsageError(f"it has format {stored_format}, and this hangproof reads {FORMAT}")
    entries = _validated(stored, _StoredBaseline, "at the top level").environments
    return Baseline([_entry(entry, f"in environment {n}") for n, entry in enumerate(entries, start=1)])


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise UsageError(f'"{key}" is there twice, with different values')
    return found


def _validated(value: object, kind: type[_T], place: str) -> _T:
    """A parsed value as that type, or an error that says what is wrong at that place."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{place}: {error}") from None


def _entry(value: object, place: str) -> Entry:
    stored, entry = _validated(value, _StoredEntry, place), Entry({}, {})
    for package, version in stored.versions.items():
        entry.versions[canonicalize_name(package)] = _validated(version, str, f'{place}, "{package}"').strip()
    for row, result in stored.results.items():
        entry.results[row.strip()] = _result(result, f'{place}, "{row}"')
    return entry


def _result(value: object, place: str) -> Result:
    """Read an outcome with or without its cause, as in "hang (extra-collective)"."""
    text = _validated(value, str, place).strip().lower()[:200]
    match = _RESULT.fullmatch(text)
    outcome, cause = match.groups() if match else (text, None)
    outcome = _SPELLINGS.get(outcome, outcome)
    try:
        check_choice("result", outcome, OUTCOMES)
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
    return Result(outcome, (cause or "").strip() or None)
