"""`hangproof bisect`."""

from __future__ import annotations

import argparse
import json
import textwrap
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from hangproof.cli import releases
from hangproof.cli.options import add_target
from hangproof.model.errors import HangproofError, UsageError
from hangproof.model.verdict import REPORT_FORMAT
from hangproof.model.wording import count_of, join_words
from hangproof.report.text import printable
from hangproof.runs.folder import REPORT, prepare_out
from hangproof.upgrades import bisection, choices, files, installer, running, table
from hangproof.upgrades.environments import Unavailable
from hangproof.upgrades.matrix import Runner
from hangproof.upgrades.results import SKIPPED, UNAVAILABLE, Result

if TYPE_CHECKING:
    from hangproof.cli.options import Commands
    from hangproof.upgrades.building import Builder


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "bisect",
        help="name the release that brought a hang in, or fixed it",
        usage=f"hangproof bisect PACKAGE FROM TO [OPTIONS] ({releases.TARGET})",
        description="Search the published releases from FROM to TO for the first on which the job ends differently.",
    )
    parser.add_argument(
        "--with",
        dest="wanted",
        action="append",
        default=[],
        metavar="'PACKAGE==V'",
        help="hold another package at one release",
    )
    releases.add_options(parser, REPORT)
    add_target(parser)
    parser.set_defaults(command=bisect)


def bisect(options: argparse.Namespace) -> int:
    case = releases.case_of(options) if len(options.ends) == 3 else None
    if case is None:
        raise UsageError(
            "name a package, two releases and a job, as in `hangproof bisect pytorch-lightning 1.9.5 2.6.6 train.py`"
        )
    package = choices.package_name(options.ends[0])
    ends = [choices.version_or_latest(text) for text in options.ends[1:]]
    held, *others = choices.combinations(options.wanted)
    if others or package in held:
        raise UsageError(
            "--with holds another package at one release here; for several, use `hangproof matrix`"
        )
    out = prepare_out(options.out) if options.out else releases.default_out()
    with running.interruptible():
        builder = releases.builder_of(options)
        search = _Search(
            package, held, builder, Runner([case], releases.runs_folder(options), lambda _: None)
        )
        text, facts = search.run(ends)
    print(printable(text), flush=True)
    files.write_text(out / REPORT, json.dumps(facts | {"report": text}, indent=1) + "\n")
    return 0 if facts["first_changed"] else 1


class _Search:
    def __init__(self, package: str, held: dict[str, str], builder: Builder, runner: Runner) -> None:
        self._package, self._held, self._builder, self._runner = package, held, builder, runner
        self._tried: dict[str, Result] = {}

    def run(self, ends: list[str]) -> tuple[str, dict[str, Any]]:
        package = self._package
        try:
            start, end = (self._builder.release(package, version) for version in ends)
        except Unavailable as error:
            raise HangproofError(f"cannot find the latest {package}: {error.result.summary}") from None
        if Version(start) == Version(end):
            raise UsageError(f"both ends are {package} {start}")
        for version in (start, end):
            if (result := self._result_on(version)).outcome in (UNAVAILABLE, SKIPPED):
                raise HangproofError(
                    f"{package} {version} is no use as an end: {table.shown(result)}: {result.summary}"
                )
        first, last = self._tried[start], self._tried[end]
        if first.kind == last.kind:
            headline = (
                f"{package} {start} and {end} do not differ: {first}, and {last}. No release can be named."
            )
            return "\n\n".join([headline, *self._diagnosis(end)]), self._facts(end, None)
        low, high = sorted(map(Version, (start, end)))
        try:
            between = list(
                map(str, installer.releases_between(package, low, high, self._builder.base.python))
            )
        except installer.Refused as error:
            raise HangproofError(f"cannot list the releases of {package}: {error}") from None
        releases.say(f"{count_of(len(between), 'release')} between {start} and {end}")
        in_order = [start, *(between if Version(start) == low else reversed(between)), end]
        found = bisection.search(in_order, self._result_on)
        return self._account(found), self._facts(found.first_changed, found)

    def _result_on(self, version: str) -> Result:
        if version not in self._tried:
            column = self._runner.on_releases(self._builder, {self._package: version, **self._held})
            # Of a suite's tests, the worst speaks for it.
            order = ("hang", "fail", UNAVAILABLE, "interrupted", "inconclusive", "pass", SKIPPED)
            result = column.problem or min(
                column.results.values(), key=lambda result: order.index(result.kind)
            )
            reason = "" if result.conclusive else f": {result.summary}"
            releases.say(f"{self._package} {version}: {table.shown(result)}{reason}")
            self._tried[version] = result
        return self._tried[version]

    def _account(self, found: bisection.Boundary) -> str:
        same, changed = self._tried[found.last_same], self._tried[found.first_changed]
        parts = [
            f"{self._package} {found.first_changed} is the first release that differs: {changed}, "
            f"where {found.last_same} gives {same}."
        ]
        if found.stepped_over:
            listed = join_words([f"{v} ({table.shown(self._tried[v])})" for v in found.stepped_over])
            parts.append(f"The change may also have come with {listed}, which had to be stepped over.")
        return "\n\n".join([*parts, *self._diagnosis(found.last_same), *self._diagnosis(found.first_changed)])

    def _diagnosis(self, version: str) -> list[str]:
        result = self._tried[version]
        report = result.verdict.get("report", result.summary)
        return [f"On {version}:\n{textwrap.indent(report, '  ')}"] if result.failed else []

    def _facts(self, version: str, found: bisection.Boundary | None) -> dict[str, Any]:
        """With the fields of the verdict on that release."""
        result = self._tried[version]
        return {
            "format": REPORT_FORMAT,
            "outcome": result.outcome,
            "cause": result.cause,
            "summary": result.summary,
            "culprit_ranks": [],
            **result.verdict,
            "package": self._package,
            "first_changed": found and found.first_changed,
            "last_unchanged": found and found.last_same,
            "stepped_over": found.stepped_over if found else [],
            "tried": [
                {
                    "version": v,
                    "outcome": r.outcome,
                    "cause": r.cause,
                    "summary": r.summary,
                    "run_dir": r.verdict.get("run_dir"),
                }
                for v, r in self._tried.items()
            ],
        }
