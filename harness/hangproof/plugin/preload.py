"""Imported by fork servers that run tests, so that no rank pays for setting pytest up. No user code runs."""

from __future__ import annotations

import contextlib
import importlib

from _pytest.assertion.rewrite import AssertionRewritingHook

from hangproof.plugin import in_rank, metadata_cache

# Plugins whose imports have no effects, and whose asserts nobody needs rewritten.
_PLUGINS = (
    "pytest_timeout",
    "pytest_cov.plugin",
    "xdist.plugin",
    "xdist.looponfail",
    "xdist.newhooks",
    "_hypothesis_pytestplugin",
    "anyio.pytest_plugin",  # comes with httpx, and imports trio if that is there
    "pdb",
)

for _name in _PLUGINS:
    with contextlib.suppress(ImportError):
        importlib.import_module(_name)
# pytest warns of a plugin that was imported before it could rewrite its asserts, and `-W error` makes that fatal.
# A server imports those above, and any that its frameworks import.
# This may go if pytest lets a plugin turn that warning off.
AssertionRewritingHook._warn_already_imported = lambda self, name: None  # type: ignore[method-assign]

metadata_cache.fill()
in_rank.prepare_config()
