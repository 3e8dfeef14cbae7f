"""pytest-cov measures the parent. Each rank adds a data file for it to combine."""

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
def coverage(wanted: Settings | None, nodeid: str) -> Iterator[None]:
    if wanted is None:
        yield
        return
    from coverage import Coverage

    measured = Coverage(
        data_suffix=True, context=f"{nodeid}|run" if wanted.per_test else None, **wanted.options
    )
    measured.set_option(
        "run:disable_warnings", ["no-data-collected", "module-not-imported", "module-not-measured"]
    )
    measured.start()
    try:
        yield
    finally:
        measured.stop()
        measured.save()
