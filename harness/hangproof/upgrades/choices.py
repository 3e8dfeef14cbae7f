"""`--with 'PACKAGE==V1,V2'`: the releases to try."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from hangproof.model.errors import UsageError

LATEST = "latest"
MAX_ENVIRONMENTS = 100


def combinations(options: Sequence[str]) -> list[dict[str, str]]:
    """Different packages multiply. With no option, there is one combination of nothing."""
    releases: dict[str, list[str]] = {}
    for option in options:
        package, equals, listed = (part.strip() for part in option.partition("=="))
        if not equals or not listed.strip(", "):
            raise UsageError(
                f"--with {option}: name a package and its releases, as in 'pytorch-lightning==2.0.9,2.1.0'"
            )
        try:
            known = releases.setdefault(package_name(package), [])
            known += (version_or_latest(text) for text in listed.split(",") if text.strip())
        except UsageError as error:
            raise UsageError(f"--with {option}: {error}") from None
    distinct = [list(dict.fromkeys(versions)) for versions in releases.values()]
    if (count := math.prod(map(len, distinct))) > MAX_ENVIRONMENTS:
        raise UsageError(
            f"the --with options multiply to {count} environments; the limit is {MAX_ENVIRONMENTS}"
        )
    return [dict(zip(releases, versions, strict=True)) for versions in itertools.product(*distinct)]


def package_name(text: str) -> str:
    try:
        return canonicalize_name(text, validate=True)
    except InvalidName:
        raise UsageError(f"{text!r} is not a package's name") from None


def version_or_latest(text: str) -> str:
    try:
        return LATEST if text.strip().lower() == LATEST else str(Version(text))
    except InvalidVersion:
        raise UsageError(f"{text.strip()!r} is not a release such as 2.1.0, nor `{LATEST}`") from None
