"""Look at a target before it runs: does it exist, and would forking change what it does?"""

from __future__ import annotations

import ast
import dataclasses
import functools
import importlib.machinery
import importlib.util
import json
import os
import subprocess
import sys
import warnings
import zipfile
from collections.abc import Iterator

from hangproof.model.errors import UsageError
from hangproof.model.job import Command, Function, Job, Module, Script, Target
from hangproof.rank.forkserver import modules, protocol

FRAMEWORKS = ("torch", "pytorch_lightning", "lightning")
# The first DDP model or optimizer imports this, which takes as long as importing torch.
_DYNAMO = "torch._dynamo"
# Modules that torch imports late read these, so a script may set them even after `import torch`.
_LATE_VARIABLES = ("TORCHDYNAMO", "TORCHINDUCTOR", "TORCH_COMPILE", "TORCH_LOGS", "PL_", "LIGHTNING_")


def check(job: Job) -> None:
    """Refuse a script or a module that is missing, or has a syntax error."""
    for file in _files_run(job):
        _parse(file)


def search_path(job: Job) -> list[str]:
    """The folders that a rank looks in before the standard library."""
    target = job.target
    if isinstance(target, Function | Command):
        return []  # a function's caller's imports were resolved against the same path
    first = job.cwd if isinstance(target, Module) else (job.cwd / target.path).resolve().parent
    return [str(first)]


def modules_to_preload(job: Job, reused: bool) -> tuple[str, ...]:
    """What a server may import on the target's behalf. Nothing, if the target must start afresh."""
    if job.start == "spawn":
        return ()
    if isinstance(job.target, Function):
        return modules_for(job.target)
    scan = _Scan(search_path(job) + _python_path(job), job.python)
    for file in list(_files_run(job)):
        scan.follow(file)
    if job.start is None and not scan.is_safe():
        return ()
    return tuple(dict.fromkeys(["torch", *([_DYNAMO] if reused else []), *scan.leading]))


def modules_for(function: Function) -> tuple[str, ...]:
    return tuple(dict.fromkeys(["torch", _DYNAMO, *function.loaded]))


def for_rank(target: Target) -> Target:
    """Without what only its fork server needs, which may be thousands of names."""
    return dataclasses.replace(target, imports=()) if isinstance(target, Function) else target


class _Scan:
    """Follow a program's first statements, through its own modules, until one could have an effect."""

    def __init__(self, folders: list[str], python: str) -> None:
        self.leading: list[str] = []  # frameworks that are imported before that point
        self._folders, self._python = folders, python
        self._seen: set[str] = set()
        self._stopped = False
        self._sets_late_variable = False

    def is_safe(self) -> bool:
        return bool(self.leading) and not self._sets_late_variable

    def follow(self, file: str) -> None:
        if file in self._seen:
            return
        self._seen.add(file)
        try:
            tree = _parse(file)
        except UsageError:  # the rank will raise it, if it gets that far
            self._stopped = True
            return
        texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
        self._sets_late_variable |= any(isinstance(t, str) and t.startswith(_LATE_VARIABLES) for t in texts)
        self._statements(tree.body, file)

    def _statements(self, statements: list[ast.stmt], file: str) -> None:
        for statement in statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._import(statement, file)
            elif isinstance(statement, ast.Try) and (first := _first_import(statement)) and not self._stopped:
                missing = not (_locate(first, self._folders) or _installed(first, self._python))
                taken = statement.handlers[0].body if missing else statement.body + statement.orelse
                self._statements(taken + statement.finalbody, file)
            elif not _is_inert(statement):
                self._stopped = True

    def _import(self, statement: ast.Import | ast.ImportFrom, file: str) -> None:
        folders, names = self._folders, [alias.name for alias in statement.names]
        if isinstance(statement, ast.ImportFrom):
            names = [".".join(filter(None, [statement.module, name])) for name in names]
            if statement.level:
                folders = [os.path.normpath(os.path.join(file, *[".."] * statement.level))]
        for name in names:
            top, own = name.partition(".")[0], _locate(name, folders)
            for own_file in own:
                self.follow(own_file)
            if own or self._stopped or top in sys.stdlib_module_names or top == "numpy":
                continue
            if top in FRAMEWORKS and _installed(top, self._python):
                self.leading.append(top)
            else:
                self._stopped = True  # some packages set variables for torch when they are imported


def _first_import(statement: ast.Try) -> str | None:
    """The package that a `try: import ...` depends on."""
    first = statement.body[0]
    if isinstance(first, ast.Import):
        name = first.names[0].name
    else:
        name = (first.module or "") if isinstance(first, ast.ImportFrom) and not first.level else ""
    return name.partition(".")[0] if statement.handlers and name != "__main__" else None


def _is_inert(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef):
        return not statement.decorator_list
    effects = (ast.Call, ast.Subscript, ast.Attribute)
    simple = isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign)
    return simple and not any(isinstance(node, effects) for node in ast.walk(statement))


def _python_path(job: Job) -> list[str]:
    entries = job.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
    return [str(job.cwd / entry) for entry in entries if entry]


def _locate(name: str, folders: list[str]) -> list[str]:
    """The source files that importing `name` runs, as far as they are under these folders."""
    files = []
    for part in name.split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
        if spec is None:
            break
        files += [spec.origin] if spec.origin and spec.origin.endswith(".py") else []
        within = [os.path.join(folder, part) for folder in folders]
        folders = within if spec.submodule_search_locations is not None else []
    return files


def _files_run(job: Job) -> Iterator[str]:
    target = job.target
    if isinstance(target, Script):
        path = os.path.join(job.cwd, target.path)
        if not os.path.exists(path):
            raise UsageError(f"no such script: {target.path}")
        if os.path.isdir(path):
            path = os.path.join(path, "__main__.py")
            if not os.path.exists(path):
                raise UsageError(f"{target.path} is a folder without a __main__.py, not a script")
        if not path.endswith(".pyc") and not zipfile.is_zipfile(path):
            yield path
    elif isinstance(target, Module):
        yield from _module_files(target.name, search_path(job) + _python_path(job), job.python)


def _module_files(name: str, folders: list[str], python: str) -> list[str]:
    if not all(name.split(".")) or "/" in name:
        raise UsageError(f"{name!r} is not a module name")
    top = name.partition(".")[0]
    importlib.invalidate_caches()
    if importlib.machinery.PathFinder.find_spec(top, folders) is None:
        installed = _installed(top, python) if top != "__main__" else None
        if installed is None:
            raise UsageError(f"no such module: {name}")
        if not installed.file:
            return []
        depth = 2 if installed.is_package else 1
        folders = [os.path.normpath(os.path.join(installed.file, *[".."] * depth))]
    if not any(_holds(os.path.join(folder, *name.split("."))) for folder in folders):
        raise UsageError(f"no such module: {name}")
    return _locate(f"{name}.__main__", folders)


def _installed(name: str, python: str) -> modules.Location | None:
    """Where the job's Python finds a top-level module, if it does."""
    if python == sys.executable:
        return modules.locate(name)
    return _ask_other_python(name, python)


@functools.cache
def _ask_other_python(name: str, python: str) -> modules.Location | None:
    command = protocol.python_calling(modules.__name__, f"print_location({name!a})", python)
    printed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout
    found = json.loads(printed.splitlines()[-1]) if printed.endswith(b"]\n") else None
    return found and modules.Location(*found)


def _holds(stem: str) -> bool:
    return any(os.path.exists(stem + ending) for ending in (".py", ".pyc", "/__main__.py", "/__main__.pyc"))


def _parse(file: str) -> ast.Module:
    try:
        with open(file, "rb") as source, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source.read(), file)
            compile(tree, file, "exec", dont_inherit=True)  # finds the likes of a stray `return`
            return tree
    except OSError as error:
        raise UsageError(f"cannot read {file}: {(error.strerror or '').lower()}") from None
    except (SyntaxError, ValueError) as error:
        line = f":{error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        reason = error.msg if isinstance(error, SyntaxError) else str(error)
        raise UsageError(f"{file}{line}: SyntaxError: {reason}") from None
