"""Run cases in one environment."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from hangproof.launch import pool
from hangproof.model.errors import HangproofError, ImportFailed
from hangproof.model.history import History
from hangproof.model.job import Job
from hangproof.model.verdict import Outcome, as_json
from hangproof.runs.loading import read_histories
from hangproof.session import live
from hangproof.upgrades import collectives, sessions
from hangproof.upgrades.cases import Case
from hangproof.upgrades.environments import Environment, Unavailable
from hangproof.upgrades.results import Result

_LAUNCHER = str(Path(__file__).with_name("launcher.py"))
_OLDEST_FORK_SERVER = (3, 10)
_NO_TESTS = 5  # pytest's exit status


class Interrupted(SystemExit):
    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind as Ctrl-C does."""

    def interrupt(number: int, frame: object) -> None:
        raise Interrupted(number)

    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def run_all(
    environment: Environment, cases: Sequence[Case], out: Path | None
) -> Iterator[tuple[str, Result]]:
    """Each result with its row's name. A command that runs pytest has a row for each test."""
    try:
        for case in cases:
            with tempfile.TemporaryDirectory(prefix="hangproof-", ignore_cleanup_errors=True) as scratch:
                cwd = Path(scratch) if case.scratch else Path.cwd()
                try:
                    if case.kind == "command":
                        yield from _command(environment, case, cwd, out, Path(scratch)).items()
                    else:
                        yield case.name, _result(_run(_job(environment, case, cwd), out, len(cases) > 1))
                except Unavailable as error:
                    yield case.name, error.result
    finally:
        if environment.python != sys.executable:
            pool.shut_down()  # its fork servers each hold a torch, and no later job can use them


def _job(environment: Environment, case: Case, cwd: Path) -> Job:
    if tuple(map(int, environment.python_version.split(".")[:2])) >= _OLDEST_FORK_SERVER:
        return dataclasses.replace(case.job(cwd), python=environment.python, env=environment.variables())
    target = ["-m", *case.words] if case.kind == "module" else case.words
    words = [sys.executable, _LAUNCHER, str(case.nproc), environment.python, *target]
    return case.watched(words, environment.variables(), cwd)


def _result(ran: live.Result) -> Result:
    passed = ran.verdict.outcome == Outcome.PASS
    profile = collectives.profile(read_histories(Path(ran.verdict.run_dir))) if passed else None
    return Result.of(as_json(ran.verdict), profile)


def _command(
    environment: Environment, case: Case, cwd: Path, out: Path | None, scratch: Path
) -> dict[str, Result]:
    words, own_folder = list(case.words), os.path.dirname(sys.executable)
    if os.sep in words[0] and os.path.dirname(os.path.abspath(words[0])) == own_folder:
        words[0] = os.path.basename(words[0])  # as in `.venv/bin/pytest`
    env = environment.variables() | sessions.variables(scratch)
    watched = _run(case.watched(words, env, cwd), out)
    session = sessions.read(scratch)
    _check_used(environment, session.prefixes, watched.attempts)
    if session.prefixes and not session.results and watched.status == _NO_TESTS:
        raise Unavailable("cannot-run", "pytest selected no test")
    own = _result(watched)
    failed = any(result.failed for result in session.results.values())
    if session.results and watched.status == int(failed) and own.kind != "hang":
        return session.results  # they account for how the command ended
    return session.results | {case.name: own}


def _run(job: Job, out: Path | None, reused: bool = False) -> live.Result:
    try:
        result = live.run(job, out, home=Path.cwd(), echo=False, reused=reused)
    except ImportFailed as error:
        raise Unavailable("cannot-import", str(error)) from None
    except HangproofError as error:
        raise Unavailable("cannot-run", str(error)) from None
    if result.signal:
        raise Interrupted(result.signal)
    return result


def _check_used(environment: Environment, prefixes: set[str], histories: Sequence[History]) -> None:
    """A command may name another Python, or activate one. Its result would then be about other releases."""
    strays = [
        prefix for prefix in prefixes if os.path.realpath(prefix) != os.path.realpath(environment.prefix)
    ]
    for history in histories:
        sites = {call.site for log in history.ranks.values() for call in log.calls}
        for file in {frame.file for site in sites for frame in site.stack}:
            folder, found, inside = file.rpartition("-packages/")
            expected = environment.locations.get(inside.partition("/")[0].replace("_", "-").lower())
            if found and expected and os.path.realpath(folder + found) != os.path.realpath(expected):
                strays.append(folder + found)
    if strays:
        reason = f"the command used {min(strays)}; have it start `python` or `pytest` from PATH"
        raise Unavailable("other-environment", reason)
