"""Imported by fork servers that run tests, so that no rank pays for setting pytest up. No user code runs."""

from __future__ import annotations

import contextlib
import importlib
import sys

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

_before = set(sys.modules)
for _name in _PLUGINS:
    with contextlib.suppress(ImportError):
        importlib.import_module(_name)
# pytest warns of a plugin that was imported before it could rewrite its asserts, unless it has this mark.
# Needed for as long as these are imported ahead.
for _name in set(sys.modules) - _before:
    if _name.startswith(("pytest_", "xdist", "_hypothesis", "anyio")):
        sys.modules[_name].__doc__ = f"{sys.modules[_name].__doc__}\nPYTEST_DONT_REWRITE"

metadata_cache.fill()
in_rank.prepare_config()
