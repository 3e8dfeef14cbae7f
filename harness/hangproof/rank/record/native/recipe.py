"""All that a build has to know of one Python and its torch.

A supervisor has no torch, and under `watch` may run another Python. So a process that lacks the compiled recorder
keeps its recipe in a file without a name, where its supervisor can read it and other users cannot change it.
"""

from __future__ import annotations

import glob
import importlib.machinery
import json
import os
import shlex
import shutil
import sys
import sysconfig
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from hangproof.model.cache import cache_folder
from hangproof.rank.anonymous import anonymous_file

MODULE = "call_cache"
SOURCE = os.path.join(os.path.dirname(__file__), "call_cache.cpp")
OFFERED = "hangproof-recipe"  # the end of that file's name in /proc


class Recipe(NamedTuple):
    path: str  # of the built module
    python: str
    prefix: str
    headers: str  # Python's
    torch: str  # its folder
    flags: list[str]
    problem: str = ""  # that no build would mend

    @classmethod
    def of(cls, torch: Any) -> Recipe:
        flags = [
            "-std=c++20" if torch.__version__ >= "2.12" else "-std=c++17",
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}",
        ]
        is_unsupported = sysconfig.get_config_var("Py_GIL_DISABLED") or sys.byteorder != "little"
        return cls(
            path=path_for(torch),
            python=sys.executable,
            prefix=sys.prefix,
            headers=sysconfig.get_path("include"),
            torch=os.path.dirname(os.path.abspath(torch.__file__)),
            flags=flags,
            problem="it needs a Python with a GIL, on a little-endian machine" if is_unsupported else "",
        )

    def offer(self) -> None:
        """Keep it open for as long as this process and its forks live."""
        os.write(anonymous_file(OFFERED), json.dumps(self).encode())

    def obstacle(self, env: Mapping[str, str]) -> str:
        """Why a build with these variables cannot start, if it cannot."""
        if self.problem:
            return self.problem
        if not find_compiler(env):
            return f"there is no C++ compiler called {env.get('CXX') or 'c++'}; install g++, or set CXX"
        if not os.path.exists(os.path.join(self.headers, "Python.h")):
            return f"Python's headers are not in {self.headers}; install python3-dev"
        return ""


def path_for(torch: Any) -> str:
    """Where the built module is. That differs for each source, Python, C library and build of torch."""
    suffix = importlib.machinery.EXTENSION_SUFFIXES[0]
    changed = os.stat(os.path.join(os.path.dirname(torch.__file__), "version.py")).st_mtime_ns
    # Machines that share a home folder may run different releases of Linux.
    libc = os.confstr("CS_GNU_LIBC_VERSION") if "CS_GNU_LIBC_VERSION" in os.confstr_names else ""
    build = f"{os.path.realpath(torch.__file__)} {torch.version.git_version} {changed} {suffix} {libc}"
    name = f"{torch.__version__}-{_checksum_of_source():08x}-{zlib.crc32(os.fsencode(build)):08x}"
    return os.path.join(cache_folder(), "recorders", name, MODULE + suffix)


def _checksum_of_source() -> int:
    checksum, headers = 0, glob.glob(os.path.join(glob.escape(os.path.dirname(SOURCE)), "*.h"))
    for path in (SOURCE, *sorted(headers)):
        with open(path, "rb") as file:
            checksum = zlib.crc32(file.read(), checksum)
    return checksum


def find_compiler(env: Mapping[str, str]) -> list[str]:
    """The words that run the C++ compiler, the first as a whole path. Empty if there is none."""
    try:
        program, *words = shlex.split(env.get("CXX") or "c++")
    except ValueError:
        return []
    found = shutil.which(program, path=env.get("PATH"))
    return [os.path.abspath(found), *words] if found else []
