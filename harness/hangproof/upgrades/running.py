"""Run cases in one environment."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hangproof.model.errors import HangproofError
from hangproof.model.history import History
from hangproof.model.verdict import Outcome, as_json
from hangproof.rank.forkserver import protocol
from hangproof.session import live
from hangproof.upgrades import children, collectives, sessions
from hangproof.upgrades.cases import Case
from hangproof.upgrades.environments import Environment, Unavailable
from hangproof.upgrades.results import Result

_LAUNCHER = str(Path(__file__).with_name("launcher.py"))
_OLDEST_WORKER = (3, 10)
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
    forks = tuple(map(int, environment.python_version.split(".")[:2])) >= _OLDEST_WORKER
    with contextlib.ExitStack() as cleanup:
        ask = None
        for case in cases:
            with tempfile.TemporaryDirectory(prefix="hangproof-", ignore_cleanup_errors=True) as scratch:
                cwd = Path(scratch) if case.scratch else Path.cwd()
                try:
                    if case.kind == "command":
                        yield from _command(environment, case, cwd, out, Path(scratch)).items()
                        continue
                    if forks:
                        ask = ask or cleanup.enter_context(_worker(environment, reused=len(cases) > 1))
                        verdict = ask(
                            {"case": dataclasses.asdict(case), "cwd": str(cwd), "out": out and str(out)}
                        )
                    else:
                        target = ["-m", *case.words] if case.kind == "module" else case.words
                        words = [sys.executable, _LAUNCHER, str(case.nproc), environment.python, *target]
                        verdict = as_json(_watch(case, words, environment.variables(), cwd, out).verdict)
                    yield case.name, _result(verdict, collectives.histories_in(Path(verdict["run_dir"])))
                except Unavailable as error:
                    yield case.name, error.result


def _result(verdict: dict[str, Any], histories: Sequence[History]) -> Result:
    passed = verdict["outcome"] == Outcome.PASS
    return Result.of(verdict, collectives.profile(histories) if passed else None)


def _command(
    environment: Environment, case: Case, cwd: Path, out: Path | None, scratch: Path
) -> dict[str, Result]:
    words, own_folder = list(case.words), os.path.dirname(sys.executable)
    if os.sep in words[0] and os.path.dirname(os.path.abspath(words[0])) == own_folder:
        words[0] = os.path.basename(words[0])  # as in `.venv/bin/pytest`
    env = environment.variables() | sessions.variables(scratch)
    watched = _watch(case, words, env, cwd, out)
    session = sessions.read(scratch)
    _check_used(environment, session.prefixes, watched.attempts)
    if session.prefixes and not session.results and watched.status == _NO_TESTS:
        raise Unavailable("cannot-run", "pytest selected no test")
    own = _result(as_json(watched.verdict), watched.attempts)
    failed = any(result.failed for result in session.results.values())
    if session.results and watched.status == int(failed) and own.kind != "hang":
        return session.results  # they account for how the command ended
    return session.results | {case.name: own}


def _watch(case: Case, words: list[str], env: dict[str, str], cwd: Path, out: Path | None) -> live.Result:
    try:
        result = live.run(case.watched(words, env, cwd), out, home=Path.cwd(), echo=False)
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


@contextlib.contextmanager
def _worker(environment: Environment, reused: bool) -> Iterator[Callable[[object], dict[str, Any]]]:
    (their_requests, requests), (answers, their_answers) = os.pipe(), os.pipe()
    call = f"serve({their_requests}, {their_answers}, {reused})"
    argv = [environment.python, *protocol.python_calling("hangproof.upgrades.worker", call)[1:]]
    with contextlib.ExitStack() as cleanup:
        log = cleanup.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        asked = cleanup.enter_context(open(requests, "wb", buffering=0))
        answered = cleanup.enter_context(open(answers))
        options = {"stdout": log, "stderr": log, "env": {**os.environ, **environment.variables()}}
        try:
            worker = cleanup.enter_context(
                children.started(argv, pass_fds=(their_requests, their_answers), **options)
            )
        finally:
            os.close(their_requests)
            os.close(their_answers)

        def ask(request: object) -> dict[str, Any]:
            with contextlib.suppress(BrokenPipeError):
                asked.write(json.dumps(request).encode() + b"\n")
            if not (line := answered.readline()):
                log.seek(0)
                reason = children.last_line(log.read()) or f"status {worker.wait()}"
                raise Unavailable("cannot-run", f"hangproof stopped in {environment.python}: {reason}")
            answer: dict[str, Any] = json.loads(line)
            if error := answer.get("error"):
                raise Unavailable(
                    "cannot-import" if error.startswith("cannot import") else "cannot-run", error
                )
            return answer

        try:
            yield ask
        except (KeyboardInterrupt, Interrupted):
            worker.terminate()
            raise
        finally:
            asked.close()  # it then stops its servers, and ends
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(20)
