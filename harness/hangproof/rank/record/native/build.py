"""Compile the recorder. This runs in a process of its own, in the Python that it is for: 3.9 or later."""

from __future__ import annotations

import importlib.util
import os
import signal
import subprocess
import sys
import tempfile

from hangproof.model.errors import HangproofError
from hangproof.rank.record import native
from hangproof.rank.record.native import stored
from hangproof.rank.record.native.recipe import SOURCE, Recipe, find_compiler

FAILED = 2  # the exit status. The last line on stderr then says why
_STOPS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)  # model/job.py has them, but needs Python 3.10


def build(recipe: Recipe, scratch: str) -> None:
    """Build the call cache in a folder that the caller removes. It is put in its place only once it has loaded."""
    stored.prune(recipe.path)
    partial = os.path.join(scratch, "partial.so")
    _compile(recipe, partial)
    _try_out(recipe, partial)
    stored.seal(partial)
    os.replace(partial, recipe.path)
    stored.forget_failures(recipe.path)


def main() -> None:
    """For `hangproof doctor --compile`: build for this Python's torch, whatever has failed before."""
    try:
        import torch

        recipe = Recipe.of(torch)
        if not _is_usable(recipe.path):
            _build_here(recipe)
        print(f"The compiled recorder is {recipe.path}")
    except (HangproofError, ImportError) as error:
        print(f"error: cannot compile the recorder: {error}", file=sys.stderr)
        sys.exit(FAILED)


def main_for_supervisor(fields: list[object], scratch: str) -> None:
    """Build a rank's recipe."""
    try:
        build(Recipe._make(fields), scratch)
    except (HangproofError, ImportError, OSError) as error:
        print("\n" + " ".join(str(error).split()), file=sys.stderr)
        os._exit(FAILED)
    os._exit(0)  # tearing torch down takes half a second


def _is_usable(path: str) -> bool:
    try:
        return stored.is_whole(path) and bool(native.connect(path, object()))
    except ImportError:
        return False


def _build_here(recipe: Recipe) -> None:
    if obstacle := recipe.obstacle(os.environ):
        raise HangproofError(obstacle)
    try:
        os.makedirs(folder := os.path.dirname(recipe.path), exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=stored.SCRATCH, dir=folder) as scratch:
            build(recipe, scratch)
    except OSError as error:
        raise HangproofError(f"cannot write {recipe.path}: {error.strerror}") from None


def _compile(recipe: Recipe, output: str) -> None:
    compiler, root, prefix = find_compiler(os.environ), recipe.torch, recipe.prefix
    includes = [
        recipe.headers,
        f"{root}/include",
        f"{root}/include/torch/csrc/api/include",
        f"{prefix}/include",
    ]
    libraries = [f"{root}/lib", f"{prefix}/lib"]  # conda keeps them in the second
    argv = [
        *compiler,
        *recipe.flags,
        *("-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden"),
        *(f"-isystem{folder}" for folder in includes),
        *(SOURCE, "-o", output),
        *(f"-L{folder}" for folder in libraries),
        *("-lc10", "-ltorch_cpu"),
    ]
    name = os.path.basename(argv[0])
    env = {**os.environ, "TMPDIR": os.path.dirname(output)}  # a compiler that is killed leaves files there
    try:
        done = subprocess.run(argv, env=env, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise HangproofError(f"cannot run {name}: {error.strerror}") from None
    if -done.returncode in _STOPS:  # somebody has stopped it, which is no failure to remember
        signal.raise_signal(-done.returncode)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        said = errors[0] if errors else done.stderr[-500:].strip() or f"status {done.returncode}"
        raise HangproofError(f"{name} failed: {said}")


def _try_out(recipe: Recipe, path: str) -> None:
    """Load the module here, where a crash harms no job."""
    found = importlib.util.find_spec("torch")
    if not found or os.path.dirname(found.origin or "") != recipe.torch:
        sys.path.insert(0, os.path.dirname(recipe.torch))  # as the job has done
    import torch

    if native.path_for(torch).split(os.sep)[-2] != recipe.path.split(os.sep)[-2]:
        raise HangproofError("torch or hangproof has changed since the job started")
    try:
        native.connect(path, object())
    except ImportError as error:
        raise HangproofError(f"what was built does not load: {error}") from None
