"""Hypothesis strategies, for a search of your own with `@given`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hypothesis import strategies as st

from hangproof import api
from hangproof.hunting import candidates
from hangproof.hunting.hunt import check_kinds
from hangproof.hunting.trials import Interrupted, trials_of
from hangproof.model.errors import UsageError
from hangproof.model.job import Limits

__all__ = ["faults"]


def faults(
    target: api.StrPath | Callable[..., object],
    nproc: int = 2,
    *,
    args: Sequence[Any] = (),
    kinds: Sequence[str] = (),
    max_size: int = 1,
    env: Mapping[str, str] | None = None,
    cwd: api.StrPath | None = None,
) -> st.SearchStrategy[list[str]]:
    """Lists for `hangproof.run(..., faults=)`, aimed at the points that this job has.

    The first draw runs the job once with no fault, to learn those. `kinds` is as for `hangproof.hunt`.
    """
    check_kinds(kinds)
    chosen = kinds or [kind for kind in candidates.DISTURBANCES if kind not in candidates.APART]
    job = api.describe_job(target, nproc, args, env=env, cwd=cwd)

    def learn() -> st.SearchStrategy[list[str]]:
        with trials_of(job, seed=0) as trials:
            try:
                clean = trials.run_first(Limits())
            except Interrupted as interrupted:
                clean = interrupted.result
            api.checked(clean, None, check=True)
        targets = candidates.targets_in(candidates.places_in(clean.attempts[0]), chosen)
        if not targets:
            raise UsageError(f"the job has no point for any of these faults: {', '.join(chosen)}")
        return candidates.combinations(targets, max_size).map(lambda found: [fault.spec for fault in found])

    return st.deferred(learn)
