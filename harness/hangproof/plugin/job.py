"""Run one marked test as a job, from pytest's own process."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import pytest

from hangproof import api
from hangproof.launch import pool
from hangproof.model.errors import ImportFailed
from hangproof.model.faults import parse_all
from hangproof.model.job import DEFAULT_TIMEOUT, Function, Job, Limits
from hangproof.plugin import debugger, in_rank, marker, parameters, rank_coverage
from hangproof.plugin.preload_list import PreloadList
from hangproof.plugin.rank_reports import RankReports
from hangproof.plugin.request import Request
from hangproof.session import live
from hangproof.session.result import Result

_PRELOADS = pytest.StashKey[PreloadList]()
_SEED = pytest.StashKey[int]()


def run(item: pytest.Item, case: marker.Case) -> RankReports:
    """Run the test in new processes, and return what they reported."""
    config = item.config
    if _PRELOADS not in config.stash:
        config.stash[_PRELOADS] = PreloadList(config)
    preloads = config.stash[_PRELOADS]
    while True:
        request = _request(item, case, tuple(preloads.left_out))
        target = api.describe_function(in_rank.run_test, [request])
        try:
            result = _launch(item, request, preloads.applied_to(target))
            break
        except ImportFailed as error:  # no rank has started
            preloads.give_up_on(error)
    if result.signal:
        _interrupt(config, result)
    ranks = RankReports(item, request, result.verdict)
    if ranks.quit:
        pytest.exit(ranks.quit)
    if case.start != "spawn" and preloads.learn(ranks.imports) and _has_more_to_run(item):
        try:  # now, so that `--durations` shows the cost at the test that caused it
            pool.prepare_latest(case.nproc or 1, preloads.applied_to(target))
        except ImportFailed as error:
            preloads.give_up_on(error)
    return ranks


def _request(item: pytest.Item, case: marker.Case, left_out: tuple[str, ...]) -> Request:
    config = item.config
    printed = config.getoption("randomly_seed", None)  # by pytest-randomly, and so it must replay everything
    seed = printed % 2**32 if isinstance(printed, int) else int.from_bytes(os.urandom(4), "big")
    return Request(
        nodeid=item.nodeid,
        path=item.path,
        function=getattr(item, "originalname", item.name),
        position=parameters.position_of(item),
        parameters=parameters.pickled(item),
        case=case,
        args=tuple(map(str, config.invocation_params.args)),
        options={} if printed is None else {"randomly_seed": printed},
        seed=config.stash.setdefault(_SEED, seed),
        left_out=left_out,
        invocation_dir=config.invocation_params.dir,
        tmp_path=_temporary(config, item.name),
        scratch=_temporary(config, "ranks"),
        coverage=rank_coverage.settings(config),
    )


def _launch(item: pytest.Item, request: Request, target: Function) -> Result:
    config, case = item.config, request.case
    limits, faults = Limits(case.timeout or _timeout(item), case.stall), parse_all(case.faults)
    echo = config.getoption("capture", "no") in ("no", "tee-sys")
    with debugger.lent(config, request.terminal_lock) as terminal:
        job = Job(
            target,
            case.nproc,
            case.backend,
            case.start,
            limits,
            faults=faults,
            gpus=case.gpus,
            terminal=terminal,
            compare_ranks=case.compare_ranks,
        )
        return live.run(job, home=config.rootpath, echo=echo)


def _has_more_to_run(item: pytest.Item) -> bool:
    from_the_end = itertools.takewhile(lambda other: other is not item, reversed(item.session.items))
    return any(map(marker.is_marked, from_the_end))


def _timeout(item: pytest.Item) -> float | None:
    """The limit that pytest-timeout would give this test, or else our default."""
    # It has no public way to ask for that. The private names may go when it does.
    plugin: Any = item.config.pluginmanager.get_plugin("timeout") or sys.modules.get("pytest_timeout")
    seconds = plugin._get_item_settings(item).timeout if hasattr(item.config, "_env_timeout") else None
    if seconds is None:
        return DEFAULT_TIMEOUT
    return seconds if seconds > 0 else None


def _temporary(config: pytest.Config, name: str) -> Path:
    """A new folder, where `tmp_path` would have one."""
    # Only fixtures can ask for the factory. The private name may go when hooks can too.
    name = re.sub(r"\W", "_", name)[:30]
    if factory := getattr(config, "_tmp_path_factory", None):
        return Path(factory.mktemp(name))
    folder = tempfile.mkdtemp(prefix=name)
    config.add_cleanup(functools.partial(shutil.rmtree, folder, ignore_errors=True))
    return Path(folder)


def _interrupt(config: pytest.Config, result: Result) -> None:
    """Show where the ranks were, and pass on the signal, which was meant for pytest too."""
    capture: Any = config.pluginmanager.get_plugin("capturemanager")
    with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
        print(f"\n{result.verdict.report}", file=sys.stderr, flush=True)
    signal.raise_signal(result.signal)
