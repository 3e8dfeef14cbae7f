"""Coverage inside ranks. pytest-cov measures the parent, and combines the data file that each rank adds."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import pytest


class Settings(NamedTuple):
    options: dict[str, Any]
    per_test: bool


def settings(config: pytest.Config) -> Settings | None:
    """How pytest-cov measures this session, if it does."""
    # pytest-cov offers these only through its plugin's controller. Use its API instead, if it gets one.
    controller = getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
    if controller is None or controller.cov is None:
        return None
    options = {
        "source": controller.cov_source,
        "branch": controller.cov_branch,
        "config_file": controller.cov_config,
        "data_file": os.path.join(controller.topdir, controller.cov.config.data_file),
    }
    return Settings(options, config.getoption("cov_context", None) == "test")


@contextlib.contextmanager
def measured(wanted: Settings | None, nodeid: str) -> Iterator[None]:
    if wanted is None:
        yield
        return
    from coverage import Coverage

    coverage = Coverage(
        data_suffix=True, context=f"{nodeid}|run" if wanted.per_test else None, **wanted.options
    )
    coverage.set_option(
        "run:disable_warnings", ["no-data-collected", "module-not-imported", "module-not-measured"]
    )
    coverage.start()
    try:
        yield
    finally:
        coverage.stop()
        coverage.save()
