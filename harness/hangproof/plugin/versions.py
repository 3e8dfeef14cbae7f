"""The releases of pytest that the plugin works with. It uses private names, which any major release may change."""

from __future__ import annotations

import re

import pytest

OLDEST, NEWEST = 8, 9


def problem() -> str:
    """Why this pytest will not do, or nothing."""
    major = re.match(r"\d+", pytest.__version__)
    if major and OLDEST <= int(major[0]) <= NEWEST:
        return ""
    return (
        f"hangproof works with pytest {OLDEST} to {NEWEST}, and this is pytest {pytest.__version__}. "
        f"Run `pip install 'pytest>={OLDEST},<{NEWEST + 1}'`"
    )
