"""Give every rank the same Hypothesis examples.

Each rank runs Hypothesis itself, with the same seed. What it tries next depends on how the last example went, so the
ranks tell each other, and all act on the worst outcome. That lets them shrink a failure together. If a rank does not
reach the end of an example, they stop comparing, and the first failure stands as it is.

Hypothesis has no public way to set the seed or the settings of a test from outside. The private names may
go if it gets one.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import reprlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import pytest

from hangproof.plugin.peers import Peers
from hangproof.plugin.request import Subject
from hangproof.rank.patching import when_imported, wrap

__tracebackhide__ = True

_FOR_PEERS = 2.0  # seconds. One that takes longer may be waiting for us, in a collective


class _FailedElsewhere(Exception):
    """The example passed on this rank, and not on another."""


class _Stop(BaseException):
    """Takes a failure past Hypothesis, which would run the test again."""


class Examples:
    """A plugin of the rank's session. `tell` gets what a failure should say, by subject."""

    def __init__(self, seed: int, peers: Peers, tell: Callable[[Subject, str], None]) -> None:
        self._seed, self._peers, self._tell = seed, peers, tell
        self._numbers = itertools.count()
        self._in_step = True
        when_imported("hypothesis.core", self._patch)

    def _patch(self, core: ModuleType) -> None:
        given: list[object] = []

        def get_random(original: Callable[..., Any], test: Any, wrapped: Any) -> Any:
            given[:] = given or [core.global_force_seed]  # by --hypothesis-seed
            settings = wrapped._hypothesis_internal_use_settings
            if wrapped._hypothesis_internal_use_seed is None and not settings.derandomize:
                # This also turns the example database off, which the ranks would change under each other.
                vars(core)["global_force_seed"] = seed = self._seed if given[0] is None else given[0]
                self._tell("seed", f"To replay it, add --hypothesis-seed={seed}")
            return original(test, wrapped)

        wrap(core, "get_random_for_wrapped_test", get_random)
        # It draws constants from the modules that happen to be loaded, which differ between ranks and runs.
        wrap(
            sys.modules.get("hypothesis.internal.conjecture.providers"),
            "is_local_module_file",
            lambda *_: False,
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Function) -> None:
        test = getattr(item, "obj", None)
        inner = getattr(getattr(test, "hypothesis", None), "inner_test", None)
        if test is None or inner is None:
            return
        _drop_what_differs(getattr(test, "__func__", test))
        if not inspect.iscoroutinefunction(inner):
            test.hypothesis.inner_test = functools.wraps(inner)(
                lambda *args, **kwargs: self._run_example(inner, args, kwargs, ["self", *item.fixturenames])
            )
            item.obj = functools.wraps(test)(lambda *args, **kwargs: _run_all(test, args, kwargs))

    def _run_example(self, test: Any, args: Any, kwargs: dict[str, Any], not_drawn: list[str]) -> Any:
        from hypothesis.errors import UnsatisfiedAssumption

        drawn = (f"{name}={reprlib.repr(value)}" for name, value in kwargs.items() if name not in not_drawn)
        self._tell("example", f"The last example was ({', '.join(drawn)}).")
        try:
            result = test(*args, **kwargs)
        except UnsatisfiedAssumption:
            if "failed" in self._compare("rejected"):
                raise _FailedElsewhere from None
            raise
        except (Exception, pytest.fail.Exception) as error:
            if self._compare("failed"):
                raise
            raise _Stop(error) from None
        outcomes = self._compare("passed")
        if "failed" in outcomes:
            raise _FailedElsewhere
        if "rejected" in outcomes:
            raise UnsatisfiedAssumption
        return result

    def _compare(self, outcome: str) -> list[str]:
        """Every rank's outcome of this example; none once the ranks are out of step."""
        if not self._in_step:
            return []
        name = f"example-{next(self._numbers)}"
        outcomes = self._peers.gather(name, outcome, _FOR_PEERS)
        # One rank may run out of time just as another sees them all.
        self._in_step = self._peers.first(name, str(outcomes is not None)) == "True"
        return (outcomes or self._peers.gather(name, outcome) or []) if self._in_step else []


def _run_all(test: Any, args: Any, kwargs: Any) -> Any:
    try:
        return test(*args, **kwargs)
    except _FailedElsewhere:
        return None
    except _Stop as stop:
        error = stop.args[0]
    raise error


def _drop_what_differs(test: Any) -> None:
    """Turn off whatever depends on a rank's own speed, lines, scores or kinds of error."""
    from hypothesis import HealthCheck, Phase, settings

    before = test._hypothesis_internal_use_settings
    test._hypothesis_internal_use_settings = settings(
        before,
        deadline=None,
        report_multiple_bugs=False,
        phases=[phase for phase in before.phases if phase not in (Phase.target, Phase.explain)],
        suppress_health_check={*before.suppress_health_check, HealthCheck.too_slow},
    )
