"""Whose code a file is: the user's, or a library's. That follows from where it is installed.

A library is what lies in site-packages or in Python itself. But the program that is being run is the user's wherever
it lies, and so is a package that pip installed from a folder of this machine. Python 3.8 loads this too.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re

# Lists of packages or paths, separated by commas.
OWN_CODE = "HANGPROOF_OWN_CODE"
LIBRARY_CODE = "HANGPROOF_LIBRARY_CODE"

# What starts a rank, and so is on its stack above the user's code.
STARTERS = frozenset(
    "python generated hangproof torch pytest _pytest pluggy pytest_timeout coverage xdist execnet".split()
)

_INSTALLED = re.compile(r"(.*/(?:site|dist)-packages)/([^/.]+)")
_STDLIB = os.path.dirname(os.__file__) + os.sep
_ANY_STDLIB = re.compile(r"/lib(64)?/python3\.\d+t?/")  # a watched job may run another Python
_HANGPROOF = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_NOTEBOOK_CELL = "<ipython-input-"  # a kernel's cells are named as files in the temporary folder
_programs: list[str] = []  # the folder or the package of each program that this process is known to run


@functools.lru_cache(maxsize=4096)
def library_of(file: str) -> str:
    """The name of the file's library, or nothing if it is the user's."""
    if file.startswith("<"):
        return (
            ""
            if file.startswith(_NOTEBOOK_CELL)
            else "python"
            if file.startswith("<frozen ")
            else "generated"
        )
    if file.startswith(_HANGPROOF):
        return "hangproof"
    installed = _INSTALLED.match(file)
    folder, package = installed.groups() if installed else _package_of(file)
    if _is_listed(file, package, OWN_CODE):
        return ""
    if _is_listed(file, package, LIBRARY_CODE):
        return package or os.path.basename(folder)
    if installed or (package and package in _installed_in(folder)):  # as by `pip install --target`
        is_run = package in _programs or file.startswith(tuple(_programs))
        return "" if is_run or _installed_in(folder).get(package) else package
    if file.startswith(_STDLIB) or _ANY_STDLIB.search(file):
        return "python"
    if "/torchinductor_" in file:
        return "generated"
    if _is_a_command(file):
        return os.path.basename(file)
    return package if package and _is_built_torch(os.path.join(folder, package)) else ""


def run_as_script(path: str) -> None:
    """Count the folder of this program as the user's, also if it is installed."""
    library_of.cache_clear()  # a fork server had other variables
    if library_of(os.path.abspath(path)):  # any other folder may hold a whole environment
        _add_program(os.path.dirname(os.path.abspath(path)) + os.sep)


def run_as_module(name: str) -> None:
    """The same for the package of a `python -m`."""
    _add_program(name.partition(".")[0])


def _add_program(place: str) -> None:
    installed = _INSTALLED.match(place)
    if (installed[2] if installed else place) not in STARTERS and not place.endswith("-packages/"):
        _programs.append(place)
    library_of.cache_clear()


def _is_listed(file: str, package: str, variable: str) -> bool:
    entries = filter(None, map(str.strip, os.environ.get(variable, "").split(",")))
    return any(
        (file + os.sep).startswith(os.path.abspath(entry) + os.sep) if os.sep in entry else entry == package
        for entry in entries
    )


def _package_of(file: str) -> tuple[str, str]:
    """The folder that the file is imported from, and its outermost package if it has one."""
    package, folder = "", os.path.dirname(file)
    while os.path.isfile(os.path.join(folder, "__init__.py")) and os.path.basename(folder):
        folder, package = os.path.split(folder)
    return folder, package


def _is_a_command(file: str) -> bool:
    """One that an installer has put beside an environment's Python."""
    folder = os.path.dirname(file)
    return not file.endswith(".py") and (
        folder.endswith("/.local/bin") or os.path.exists(f"{folder}/python3")
    )


def _is_built_torch(folder: str) -> bool:
    """The collectives themselves are never the user's, also where torch was built from source."""
    return os.path.isfile(os.path.join(folder, "distributed", "distributed_c10d.py"))


@functools.lru_cache(maxsize=64)
def _installed_in(folder: str) -> dict[str, bool]:
    """The packages that an installer has put in this folder, each with whether it was by `pip install .`.

    Of site-packages, only the latter: the rest are libraries anyway, and reading their lists takes time.
    """
    packages: dict[str, bool] = {}
    with contextlib.suppress(OSError):
        for about in (
            os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(".dist-info")
        ):
            is_local = _is_from_a_folder(about)
            if is_local or not folder.endswith("-packages"):
                packages.update(dict.fromkeys(_packages_of(about), is_local))
    return {name: is_local and not _is_built_torch(f"{folder}/{name}") for name, is_local in packages.items()}


def _packages_of(about: str) -> set[str]:
    try:
        with open(f"{about}/RECORD", encoding="utf-8") as files:
            return {re.split(r"[/.,]", line)[0] for line in files}
    except (OSError, ValueError):
        return set()


def _is_from_a_folder(about: str) -> bool:
    """conda's packages name the folder that they were built in, which is not here."""
    try:
        with open(f"{about}/direct_url.json", "rb") as file:
            origin = json.load(file)
        return "dir_info" in origin and os.path.isdir(_path_of(origin["url"]))
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _path_of(url: str) -> str:
    from urllib.parse import unquote, urlsplit  # seldom needed, and every watched process loads this module

    return unquote(urlsplit(url).path)
