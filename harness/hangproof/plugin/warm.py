"""Imported by fork servers that run tests, so that no rank pays for importing pytest."""

import importlib

from _pytest.config import default_plugins

for name in default_plugins:
    importlib.import_module(f"_pytest.{name}")
importlib.import_module("hangproof.plugin.in_rank")
