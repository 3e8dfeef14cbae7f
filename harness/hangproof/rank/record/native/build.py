"""Compile the recorder for this Python's torch. `hangproof doctor --compile` runs this in a process of its own."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile

from hangproof.model.errors import HangproofError
from hangproof.rank.record import native


def build() -> str:
    """Build the call cache, unless it has been built, and return its path."""
    import torch

    path, root = native.path_for(torch), os.path.dirname(torch.__file__)
    compiler, headers = shlex.split(os.environ.get("CXX") or "c++"), sysconfig.get_path("include")
    if os.path.exists(path):
        return path
    if not shutil.which(compiler[0]):
        raise HangproofError(f"there is no C++ compiler called {compiler[0]}; install g++, or set CXX")
    if not os.path.exists(os.path.join(headers, "Python.h")):
        raise HangproofError(f"Python's headers are not in {headers}; install python3-dev")
    if sysconfig.get_config_var("Py_GIL_DISABLED") or sys.byteorder != "little":
        raise HangproofError("it needs a Python with a GIL, on a little-endian machine")
    includes = [headers, f"{root}/include", f"{root}/include/torch/csrc/api/include", f"{sys.prefix}/include"]
    libraries = [f"{root}/lib", f"{sys.prefix}/lib"]  # conda keeps them in the second
    standard = "c++20" if torch.__version__ >= "2.12" else "c++17"
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with tempfile.TemporaryDirectory(dir=os.path.dirname(path)) as scratch:
            partial = os.path.join(scratch, "partial.so")
            argv = [
                *compiler,
                *(f"-std={standard}", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden"),
                f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}",
                *(f"-isystem{folder}" for folder in includes),
                *(native.SOURCE, "-o", partial),
                *(f"-L{folder}" for folder in libraries),
                *("-lc10", "-ltorch_cpu"),
            ]
            done = subprocess.run(argv, capture_output=True, text=True, errors="replace")
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "error" in line]
                raise HangproofError(f"{compiler[0]} failed: {errors[0] if errors else done.stderr[-500:]}")
            os.replace(partial, path)
    except OSError as error:
        raise HangproofError(f"cannot write {path}: {error.strerror}") from None
    return path


def main() -> None:
    try:
        print(f"The compiled recorder is {build()}")
    except (HangproofError, ImportError) as error:
        print(f"error: cannot compile the recorder: {error}", file=sys.stderr)
        sys.exit(2)
