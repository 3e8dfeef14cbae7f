"""Imported by fork servers that run tests, so that no rank pays for setting pytest up. No user code runs."""

from __future__ import annotations

import contextlib
import importlib

from _pytest.assertion.rewrite import AssertionRewritingHook

from hangproof.plugin import in_rank, metadata_cache
from hangproof.rank.state import state

# Plugins whose imports are known to have no effects. The first rank finds the others.
_PLUGINS = (
    "pytest_timeout",
    "pytest_cov.plugin",
    "xdist.plugin",
    "xdist.looponfail",
    "xdist.newhooks",
    "_hypothesis_pytestplugin",
    "anyio.pytest_plugin",  # comes with httpx, and imports trio if that is there
    "huggingface_hub._pytest_plugin",  # its package imports the rest of itself only on use
)

for _name in _PLUGINS:
    with contextlib.suppress(ImportError):
        importlib.import_module(_name)


def _mark_rewrite(self: AssertionRewritingHook, *names: str) -> None:
    self._must_rewrite.update(names)
    self._marked_for_rewrite_cache.clear()


# pytest warns of a plugin that was imported before it could rewrite its asserts, and `-W error` makes that fatal.
# A server imports those above, and any that its frameworks import. Even the search for them is slow in a forked
# rank, as it touches the name of every module.
# This may go if pytest lets a plugin turn that warning off.
AssertionRewritingHook._warn_already_imported = lambda self, name: None  # type: ignore[method-assign]
if {"_must_rewrite", "_marked_for_rewrite_cache"} <= set(
    AssertionRewritingHook.mark_rewrite.__code__.co_names
):
    AssertionRewritingHook.mark_rewrite = _mark_rewrite  # type: ignore[method-assign]

state.runs_tests = True
metadata_cache.fill()
in_rank.prepare_config()
