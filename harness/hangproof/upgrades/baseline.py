"""Results that a team commits, for later runs to be compared with. docs/upgrades.md has the format."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import Version

from hangproof.model.choices import check_choice
from hangproof.model.errors import UsageError
from hangproof.model.upgrades import OUTCOMES, SKIPPED, Result, Versions
from hangproof.upgrades import files
from hangproof.upgrades.versions import release

FORMAT = 1
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(rf"{_STRING}|((?://|#).*)")
_LAST_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*[\]}}])")
_RESULT = re.compile(r"([^\s(]*)\s*(?:\(([^()]*)\))?")


@dataclass
class Entry:
    versions: dict[str, str]
    results: dict[str, Result]


@dataclass
class Baseline:
    entries: list[Entry]

    def result(self, name: str, versions: Versions, packages: Collection[str] | None = None) -> Result | None:
        """On these releases; else on the newest that are older; else on the oldest. `packages` are those that count."""
        entries = [entry for entry in self.entries if name in entry.results]
        counted = sorted(set(versions if packages is None else packages) & versions.keys() - {"python"})

        def order(of: Versions) -> list[Version]:
            return [release(of.get(package, versions[package])) for package in counted]

        def nearness(entry: Entry) -> tuple[list[Version], bool]:
            return order(entry.versions), entry.versions == versions

        ours = order(versions)
        older = [e for e in entries if all(a <= b for a, b in zip(order(e.versions), ours, strict=True))]
        nearest = max(reversed(older), key=nearness) if older else min(entries, key=nearness, default=None)
        return nearest.results[name] if nearest else None

    def add(self, versions: Versions, results: Mapping[str, Result]) -> None:
        """What this run did not run stays as it was."""
        kept = {name: r for name, r in results.items() if r.conclusive or r.outcome == "inconclusive"}
        same = next((entry for entry in self.entries if entry.versions == versions), None)
        if same:
            same.results |= kept
        elif kept:
            self.entries.append(Entry(dict(versions), kept))


def load(path: Path) -> Baseline:
    return parse(files.read_text(path, "baseline"), str(path))


def open_for_saving(path: Path) -> Baseline:
    """A file that cannot be read as a baseline is an error, so it is never overwritten."""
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
    for pattern in (_COMMENT, _LAST_COMMA):  # blanked, so that an error's place stays true
        text = pattern.sub(lambda match: " " * len(match[1]) if match[1] else match[0], text)
    try:
        # Numbers stay text, as a release that is typed without quotes may end in 0.
        return _baseline(json.loads(text, object_pairs_hook=_once_each, parse_float=str, parse_int=str))
    except json.JSONDecodeError as error:
        conflict = text[error.pos :].startswith(("<<<<<<<", "=======", ">>>>>>>"))
        reason = "a merge conflict is unresolved" if conflict else error.msg.lower().removesuffix(" at")
        raise UsageError(
            f"the baseline {name} is damaged at line {error.lineno}, column {error.colno}: {reason}"
        ) from None
    except RecursionError:
        raise UsageError(f"the baseline {name} is damaged: it is nested too deeply") from None
    except UsageError as error:
        raise UsageError(f"cannot use the baseline {name}: {error}") from None


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise UsageError(f'"{key}" is there twice, with different values')
    return found


def _baseline(stored: object) -> Baseline:
    if not isinstance(stored, dict) or not {"format", "environments"} & stored.keys():
        raise UsageError('it has no "format" and no "environments", so it is some other file')
    stored_format = _field(stored, "format", str, "the top level")
    if stored_format != str(FORMAT):
        raise UsageError(f"it has format {stored_format}, and this hangproof reads {FORMAT}")
    entries = []
    for number, entry in enumerate(_field(stored, "environments", list, "the top level"), start=1):
        place = f"environment {number}"
        versions, results = (_field(entry, key, dict, place) for key in ("versions", "results"))
        entries.append(
            Entry(
                {canonicalize_name(key): _field(versions, key, str, place).strip() for key in versions},
                {
                    key.strip(): _result(_field(results, key, str, place), f'{place}, "{key}"')
                    for key in results
                },
            )
        )
    return Baseline(entries)


def _field(owner: object, key: str, kind: type, place: str) -> Any:
    if not isinstance(owner, dict) or key not in owner:
        raise UsageError(f'{place} has no "{key}"')
    if not isinstance(owner[key], kind):
        wanted = {"str": "text", "list": "a list in [ ]", "dict": "names and values in { }"}[kind.__name__]
        raise UsageError(f'in {place}, "{key}" must be {wanted}')
    return owner[key]


def _result(text: str, place: str) -> Result:
    text = text.strip().lower()[:200]
    match = _RESULT.fullmatch(text)
    outcome, cause = match.groups() if match else (text, None)
    outcome = {"passed": "pass", "failed": "fail", "hangs": "hang", "skip": SKIPPED}.get(outcome, outcome)
    try:
        check_choice("result", outcome, OUTCOMES)
    except UsageError as error:
        raise UsageError(f"in {place}: {error}") from None
    return Result(outcome, (cause or "").strip() or None)
