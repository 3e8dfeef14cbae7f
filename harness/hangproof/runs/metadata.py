"""`run.json`: how a run was started, as far as that is safe to pass on."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hangproof.ledger import plain_files, records
from hangproof.model.errors import HangproofError
from hangproof.model.faults import Fault, parse_all
from hangproof.model.frames import before_copying
from hangproof.model.history import History
from hangproof.model.job import DEFAULT_STALL, Command, Function, Job
from hangproof.runs.folder import RUN, RunFolder
from hangproof.runs.redaction import ALLOWED_VARIABLES, job_without_secrets, without_secrets

_PACKAGES = "hangproof torch lightning pytorch_lightning torchmetrics accelerate transformers".split()
_SITE_FOLDER = re.compile(r"(.*/lib(?:64)?/python(3\.\d+)t?/(?:site|dist)-packages)/torch/")


@dataclass(frozen=True)
class RunMetadata:
    """Early folders of format 1 have only the backend and the faults."""

    backend: str | None = None
    faults: tuple[Fault, ...] = ()
    cwd: str = ""
    test: str = ""
    replay: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)


def write(folder: RunFolder, job: Job, start: str, hash_seeds: Sequence[str]) -> None:
    env = {**os.environ, **job.env}
    allowed = {name: env[name] for name in sorted(ALLOWED_VARIABLES & env.keys())}
    test = env.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
    given = {name: value for name, value in job.env.items() if name in allowed}
    given |= {"HANGPROOF_HASH_SEEDS": ",".join(hash_seeds)} if hash_seeds else {}
    variables = [f"{name}={shlex.quote(value)}" for name, value in given.items()]
    words = (
        ["pytest", test]
        if test and (isinstance(job.target, Function) or start == "pytest")
        else _command(job_without_secrets(job))
    )
    content = {
        "format": records.FORMAT,
        "backend": job.backend,
        "faults": [fault.spec for fault in job.faults],
        "cwd": before_copying(str(job.cwd)),
        "test": test or None,
        "replay": " ".join([*variables, shlex.join(map(before_copying, words))]),
        "environment": allowed,
        "versions": {"python": sys.version.split()[0], **_installed(tuple(sys.path))},
        "start": start,
    }
    content |= {"world_size": job.nproc} if job.nproc else {}
    content |= {"hash_seeds": list(hash_seeds)} if hash_seeds else {}
    folder.write(RUN, content)


def correct_versions(folder: RunFolder, attempts: Sequence[History]) -> None:
    """Put in the versions of the job's own Python, if its frames show that it is not ours."""
    calls = (log.calls[0] for history in attempts for log in history.ranks.values() if log.calls)
    site = next(filter(None, (_SITE_FOLDER.match(f.file) for call in calls for f in call.site.stack)), None)
    if site is None or site[1] in sys.path:
        return
    ours = {name: number for name, number in _installed(tuple(sys.path)).items() if name == "hangproof"}
    versions = {"python": site[2], **_installed((site[1],)), **ours}
    with contextlib.suppress(OSError, ValueError):
        folder.write(RUN, {**plain_files.read_json(folder.path / RUN), "versions": versions})


def read(folder: RunFolder) -> RunMetadata:
    path = folder.path / RUN
    try:
        stored = plain_files.read_json(path)
        return RunMetadata(
            backend=stored["backend"] and str(stored["backend"]),
            faults=parse_all(stored.get("faults", ())),
            cwd=str(stored.get("cwd") or ""),
            test=str(stored.get("test") or ""),
            replay=str(stored.get("replay") or ""),
            environment=_texts(stored.get("environment", {})),
            versions=_texts(stored.get("versions", {})),
        )
    except FileNotFoundError:  # the disk was full
        return RunMetadata()
    except OSError as error:
        raise HangproofError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise HangproofError(f"{path} is damaged") from None


def _texts(mapping: dict[Any, Any]) -> dict[str, str]:
    return {str(name): str(value) for name, value in mapping.items()}


def _command(job: Job) -> list[str]:
    """The command that runs this job again."""
    target, stall = job.target, job.limits.stall
    if isinstance(target, Function):
        return without_secrets(sys.orig_argv, job.cwd)
    options = {
        "-n": job.nproc,
        "--backend": job.backend,
        "--start": job.start,
        "--timeout": job.limits.timeout,
        "--stall": None if stall == DEFAULT_STALL and not job.is_watched else stall,
    }
    words = [
        word for name, value in options.items() if value for word in (name, str(value).removesuffix(".0"))
    ]
    words += [word for fault in job.faults for word in ("--fault", fault.spec)]
    words += ["--compare-ranks"] if job.compare_ranks else []
    if isinstance(target, Command):
        words += ["--report-only"] if job.report_only else []
        return ["hangproof", "watch", *words, "--", *target.words]
    return ["hangproof", "run", *words, *target.words]


@functools.lru_cache(maxsize=8)
def _installed(path: tuple[str, ...]) -> dict[str, str]:
    """The frameworks' versions, by their folders' names: every run asks, and importlib.metadata is slow."""
    found: dict[str, str] = {}
    for folder in path:
        try:
            names = os.listdir(folder or ".")
        except OSError:
            continue
        for name in (name for name in names if name.endswith(".dist-info")):
            package, _, number = name.removesuffix(".dist-info").partition("-")
            found.setdefault(package, number)
    return {package.replace("_", "-"): found[package] for package in _PACKAGES if package in found}
