"""Run cases in one environment. Only the fork servers and the ranks use its Python."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from hangproof.launch import pool
from hangproof.model.errors import HangproofError, ImportFailed
from hangproof.model.history import History
from hangproof.model.job import Command, Job, Module, Script
from hangproof.model.upgrades import Result
from hangproof.model.verdict import Outcome, as_json
from hangproof.session import live
from hangproof.session import result as session_result
from hangproof.upgrades import collectives, pytest_results
from hangproof.upgrades.cases import Case
from hangproof.upgrades.environments import Environment, Unavailable

_LAUNCHER = str(Path(__file__).with_name("launcher.py"))
_OLDEST_FORK_SERVER = Version("3.10.0a0")
_NO_TESTS = 5  # pytest's exit status


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Make SIGTERM and SIGHUP unwind as Ctrl-C does, so that an unfinished build is removed."""

    def interrupt(number: int, frame: object) -> None:
        sys.exit(128 + number)

    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def run_all(environment: Environment, cases: Sequence[Case], out: Path | None) -> dict[str, Result]:
    """The results by row. A command that runs pytest has a row for each test."""
    results: dict[str, Result] = {}
    for case in cases:
        with tempfile.TemporaryDirectory(prefix="hangproof-", ignore_cleanup_errors=True) as scratch:
            job = replace(case.job, env=environment.variables())
            if case.in_empty_folder:
                job = replace(job, cwd=Path(scratch))
            try:
                if job.is_watched:
                    results |= _run_command(environment, case.name, job, out, Path(scratch))
                else:
                    results[case.name] = _result(_run(_in(environment, job), out, reused=len(cases) > 1))
            except Unavailable as error:
                results[case.name] = error.result
    if environment.python != sys.executable and not all(case.job.is_watched for case in cases):
        pool.shut_down()  # its fork servers each hold a torch, and no later job can use them
    return results


def _in(environment: Environment, job: Job) -> Job:
    """The job, with its ranks in that environment's Python."""
    assert isinstance(job.target, Script | Module)
    if Version(environment.python_version.rstrip("+")) >= _OLDEST_FORK_SERVER:
        return replace(job, python=environment.python)
    words = (sys.executable, _LAUNCHER, str(job.nproc), environment.python, *job.target.words)
    return replace(job, target=Command(words), nproc=None, start=None)


def _run_command(
    environment: Environment, name: str, job: Job, out: Path | None, scratch: Path
) -> dict[str, Result]:
    assert isinstance(job.target, Command)
    program, *args = job.target.words
    if os.sep in program and os.path.dirname(os.path.abspath(program)) == os.path.dirname(sys.executable):
        program = os.path.basename(program)  # `.venv/bin/pytest` stands for the environment's own
    env = {**job.env, **pytest_results.variables(scratch)}
    ran = _run(replace(job, target=Command((program, *args)), env=env), out)
    tests, prefixes = pytest_results.read(scratch)
    _check_stayed_in(environment, prefixes, ran.attempts)
    if prefixes and not tests and ran.status == _NO_TESTS:
        raise Unavailable("cannot-run", "pytest selected no test")
    own = _result(ran)
    expected_status = 1 if any(result.failed for result in tests.values()) else 0
    if tests and ran.status == expected_status and own.kind != "hang":
        return tests  # they account for how the command ended
    return tests | {name: own}


def _run(job: Job, out: Path | None, reused: bool = False) -> session_result.Result:
    try:
        ran = live.run(job, out, home=Path.cwd(), echo=False, reused=reused, build_recorder=False)
    except ImportFailed as error:
        raise Unavailable("cannot-import", str(error)) from None
    except HangproofError as error:
        raise Unavailable("cannot-run", str(error)) from None
    if ran.signal:
        sys.exit(128 + ran.signal)
    return ran


def _result(ran: session_result.Result) -> Result:
    passed = ran.verdict.outcome == Outcome.PASS
    return Result.of(as_json(ran.verdict), collectives.profile(Path(ran.verdict.run_dir)) if passed else None)


def _check_stayed_in(environment: Environment, prefixes: set[str], histories: Sequence[History]) -> None:
    """Refuse a command that named another Python, or activated one: its result is about other releases."""
    others = [path for path in prefixes if os.path.realpath(path) != os.path.realpath(environment.prefix)]
    for history in histories:
        sites = {call.site for log in history.ranks.values() for call in log.calls}
        for file in {frame.file for site in sites for frame in site.stack}:
            folder, found, inside = file.rpartition("-packages/")
            expected = environment.locations.get(inside.partition("/")[0].replace("_", "-").lower())
            if found and expected and os.path.realpath(folder + found) != os.path.realpath(expected):
                others.append(folder + found)
    if others:
        reason = f"the command used {min(others)}; have it start `python` or `pytest` from PATH"
        raise Unavailable("other-environment", reason)
