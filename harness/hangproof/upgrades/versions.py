"""The releases that are installed in this process, and the order of releases."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import sys

from packaging.version import InvalidVersion, Version

from hangproof.model.upgrades import Versions

FRAMEWORKS = ("torch", "pytorch-lightning", "lightning")  # whose releases are always noted


@functools.cache
def installed_versions() -> Versions:
    versions = {"python": "{}.{}".format(*sys.version_info)}
    for package in FRAMEWORKS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package).partition("+")[0]
    return versions


def release(version: str) -> Version:
    """A version to sort by: without a build's tag, such as +cpu, and lowest if it is malformed."""
    try:
        return Version(Version(version).public)
    except InvalidVersion:
        return Version("0")
