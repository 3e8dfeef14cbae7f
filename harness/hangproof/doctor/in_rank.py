"""The job that `hangproof doctor` runs: the all-reduce of `rank/checkup.py`, and a look at the recorder."""

from __future__ import annotations

import os
import sys

from hangproof.rank import checkup
from hangproof.rank.record import native
from hangproof.rank.record.native import stored


def _recorder_problem() -> str:
    """Why this rank has no compiled recorder, if a long job would not build one either."""
    if os.environ.get(native.SWITCH) == "0":
        return f"{native.SWITCH} is 0"
    return "".join(stored.known_problem(recipe, os.environ) for recipe in native.wanted)


if __name__ == "__main__":
    *arguments, problem_file = sys.argv[1:]
    if os.environ["RANK"] == "0":
        with open(problem_file, "w", errors="replace") as file:
            file.write(_recorder_problem())
    checkup.main(*arguments)
