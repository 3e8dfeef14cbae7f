"""`hangproof.run`, `hangproof.watch` and `hangproof.hunt`."""

from __future__ import annotations

import operator
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hangproof.launch.targets import FRAMEWORKS
from hangproof.model.errors import UsageError
from hangproof.model.faults import parse_all
from hangproof.model.job import (
    DEFAULT_BUDGET,
    DEFAULT_STALL,
    DEFAULT_TIMEOUT,
    Command,
    Function,
    Job,
    Limits,
    Script,
    check_nproc,
    check_seconds,
)
from hangproof.model.results import PROBLEM, VALUE, Results, Returned
from hangproof.model.verdict import JobFailed, Verdict, check_expect, meets
from hangproof.session import live
from hangproof.session.result import Result

StrPath = str | os.PathLike[str]


def run(
    target: StrPath | Callable[..., object],
    nproc: int = 2,
    *,
    args: Sequence[Any] = (),
    backend: str | None = None,
    start: str | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    stall: float = DEFAULT_STALL,
    env: Mapping[str, str] | None = None,
    cwd: StrPath | None = None,
    out: StrPath | None = None,
    expect: str | None = None,
    check: bool = True,
    faults: Sequence[str] = (),
    compare_ranks: bool = False,
) -> Verdict:
    """Run a script, or a module-level function, in `nproc` new processes, and judge the job.

    As under torchrun, the target calls `init_process_group` itself. Raises `JobFailed`, with the
    report, unless the job passes or has the outcome or cause in `expect`, or `check` is false.
    The verdict's `results` are what the function returned in each rank.
    """
    __tracebackhide__ = True
    check_expect(expect)
    job = describe_job(target, nproc, args, backend, start, env, cwd)
    check_seconds("stall", stall)
    job = replace(
        job, limits=Limits(timeout, stall), faults=parse_all(faults, nproc), compare_ranks=compare_ranks
    )
    return checked(_run_for_results(job, Path(out) if out else None), expect, check)


def watch(
    command: Sequence[StrPath],
    *,
    backend: str | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    stall: float | None = None,
    env: Mapping[str, str] | None = None,
    cwd: StrPath | None = None,
    out: StrPath | None = None,
    expect: str | None = None,
    check: bool = True,
    faults: Sequence[str] = (),
    compare_ranks: bool = False,
) -> Verdict:
    """Run a command, such as torchrun, and judge the ranks that it starts. It raises as `run` does.

    A stall that cannot be proven ends the job only if `stall` is given.
    """
    __tracebackhide__ = True
    check_expect(expect)
    if isinstance(command, str | bytes) or not isinstance(command, Sequence) or not command:
        raise UsageError(
            f"the command must be a list of words, as in ['torchrun', 'train.py'], not {command!r}"
        )
    words = tuple(map(str, command))
    if any("\0" in word for word in words):
        raise UsageError(f"the command has a null character in it: {command!r}")
    job = Job(
        Command(words),
        None,
        backend,
        limits=Limits(timeout, stall),
        env=_environment(env),
        cwd=Path.cwd() / (cwd or ""),
        faults=parse_all(faults),
        gpus=None if backend == "nccl" else 0,
        compare_ranks=compare_ranks,
    )
    result = live.run(job, Path(out) if out else None, home=Path.cwd(), echo=True, announce=_if_running)
    return checked(result, expect, check)


def hunt(
    target: StrPath | Callable[..., object],
    nproc: int = 2,
    *,
    args: Sequence[Any] = (),
    budget: float = DEFAULT_BUDGET,
    seed: int | None = None,
    kinds: Sequence[str] = (),
    backend: str | None = None,
    start: str | None = None,
    timeout: float | None = None,
    stall: float | None = None,
    env: Mapping[str, str] | None = None,
    cwd: StrPath | None = None,
    out: StrPath | None = None,
    expect: str | None = None,
    check: bool = True,
) -> Verdict:
    """Search for `budget` seconds for a fault that makes the job hang. It raises as `run` does.

    The verdict is that of the smallest finding, with its faults, or a pass if there is none.
    """
    __tracebackhide__ = True
    from hangproof.hunting import hunt as hunting  # Hypothesis is slow to import

    check_expect(expect)
    job, plan = (
        describe_job(target, nproc, args, backend, start, env, cwd),
        hunting.Plan(budget, seed, kinds, timeout, stall),
    )
    return checked(hunting.hunt(job, plan, Path(out) if out else None, Path.cwd()), expect, check)


def describe_job(
    target: object,
    nproc: int,
    args: object,
    backend: str | None = None,
    start: str | None = None,
    env: Mapping[str, str] | None = None,
    cwd: StrPath | None = None,
) -> Job:
    check_nproc(nproc)
    return Job(
        _target(target, args), nproc, backend, start, env=_environment(env), cwd=Path.cwd() / (cwd or "")
    )


def _run_for_results(job: Job, out: Path | None) -> Result:
    """Run the job, and add what its ranks returned to the verdict."""
    if not isinstance(job.target, Function):
        return live.run(job, out, home=Path.cwd())
    # Not in the run folder, which is kept and passed around.
    with tempfile.TemporaryDirectory(prefix="hangproof-results-", ignore_cleanup_errors=True) as folder:
        result = live.run(replace(job, target=replace(job.target, results=folder)), out, home=Path.cwd())
        results = Results([_returned(Path(folder, str(rank))) for rank in range(job.nproc or 0)])
    return replace(result, verdict=replace(result.verdict, _results=results))


def _returned(stem: Path) -> Returned:
    value, problem = stem.with_suffix(VALUE), stem.with_suffix(PROBLEM)
    if value.exists():
        return value.read_bytes()
    return problem.read_text(errors="replace") if problem.exists() else None


def _if_running(result: Result) -> None:
    if result.left_running:
        print(result.verdict.report, file=sys.stderr, flush=True)


def checked(result: Result, expect: str | None, check: bool) -> Verdict:
    """Return the verdict, or raise if it is not the expected one or the caller was signalled."""
    __tracebackhide__ = True
    if result.signal:
        print(result.verdict.report, file=sys.stderr)
        signal.raise_signal(result.signal)  # it was meant for the caller too
    if check and not meets(result.verdict, expect):
        raise JobFailed(unexpected(result.verdict, expect), result.verdict)
    return result.verdict


def unexpected(verdict: Verdict, expect: str | None) -> str:
    """The message for a verdict that is not the expected one."""
    if expect is None:
        return verdict.report
    if expect in (verdict.outcome, verdict.cause):
        return f"got {expect} as expected, but a fault never fired\n{verdict.report}"
    got = f"{verdict.outcome} ({verdict.cause})" if verdict.cause else verdict.outcome
    return f"expected {expect}, but got {got}\n{verdict.report}"


def describe_function(function: Callable[..., object], args: Sequence[Any]) -> Function:
    """What a rank needs to find and call this function."""
    module, qualname = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    try:
        importable = operator.attrgetter(qualname)(sys.modules[module]) == function
    except (KeyError, AttributeError):
        importable = False
    file = getattr(sys.modules.get(module), "__file__", None)
    if not importable or not (file and os.path.isfile(file)):
        raise UsageError(
            f"the ranks cannot import {qualname or function!r}: "
            "pass a function that is defined at the top level of a file, and give its arguments in args="
        )
    try:
        pickled = pickle.dumps(tuple(args))
    except Exception as error:
        raise UsageError(f"args= cannot be sent to the ranks: {error}") from None
    needs_main = module == "__main__" or b"__main__" in pickled
    main_file = getattr(sys.modules["__main__"], "__file__", None) if needs_main else None
    path = tuple(os.path.abspath(entry) for entry in sys.path)
    loaded = tuple(name for name in FRAMEWORKS if name in sys.modules)
    return Function(module, qualname, os.path.abspath(file), pickled, path, main_file, loaded)


def _target(target: object, args: object) -> Script | Function:
    if isinstance(args, str | bytes) or not isinstance(args, Sequence):
        raise UsageError(f"args= takes a list, as in args=['--epochs', '2'], not {args!r}")
    if isinstance(target, str | os.PathLike):
        return Script(os.fspath(target), tuple(map(str, args)))
    if callable(target):
        return describe_function(target, args)
    raise UsageError(f"the target must be the path of a script or a function, not {target!r}")


def _environment(env: Mapping[str, str] | None) -> dict[str, str]:
    if env is not None and not isinstance(env, Mapping):
        raise UsageError(f"env= takes a mapping of names to values, not {env!r}")
    values = {str(name): str(value) for name, value in (env or {}).items()}
    for name, value in values.items():
        if not name or "=" in name or "\0" in name + value:
            raise UsageError(f"env= has a variable that cannot be set: {name!r}")
    return values
