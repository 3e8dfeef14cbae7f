"""Lightning's `ddp` starts its other ranks by running `sys.argv` again. In a watched test, that is this script."""

import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path

_VARIABLE = "HANGPROOF_TEST_REQUEST"


def redirect_to(function: Callable[[], None], file: Path) -> None:
    """Make a relaunch of this process call the function, which is kept in the file."""
    file.write_bytes(pickle.dumps(sys.path) + pickle.dumps(function))
    os.environ[_VARIABLE] = str(file)
    sys.argv = [__file__]


if __name__ == "__main__":
    with open(os.environ[_VARIABLE], "rb") as saved:
        sys.path[:] = pickle.load(saved)  # first, as loading the function imports its module
        function = pickle.load(saved)
    function()
