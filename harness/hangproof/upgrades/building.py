"""Cached environments. Each holds only what differs from its base, and sees the base's packages behind its own."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from hangproof.model import cache
from hangproof.model.errors import HangproofError
from hangproof.upgrades import environments, files, installer, pins
from hangproof.upgrades.choices import LATEST
from hangproof.upgrades.environments import Environment, Unavailable

_LAYOUT = 1  # raise it when a cached environment would be built differently
_READY = "hangproof-ready.json"  # written last, so a folder without it is an interrupted build


class Builder:
    """Builds environments on one base: a Python, an environment's folder, or None for our own."""

    def __init__(self, base: str | None, pin_files: Sequence[Path], say: Callable[[str], None]) -> None:
        python = environments.find_python(base)
        self._pins, self._say = pins.load(pin_files), say
        try:
            self.base = environments.inspect(python)
        except Unavailable as error:
            raise HangproofError(f"cannot build on {python}: {error.result.summary}") from None

    def release(self, package: str, version: str) -> str:
        """The version, with `latest` looked up."""
        with _installing():
            return installer.latest(package, self.base.python) if version == LATEST else version

    def build(self, wanted: Mapping[str, str]) -> Environment:
        """An environment with these releases, from the cache if it is there."""
        base = self.base
        if "torch" not in base.installed and "torch" not in wanted:
            raise Unavailable("cannot-import", f"{base.python} has no torch: add --with torch==VERSION")
        plan = pins.plan(wanted, self._pins, base.python_version, base.installed)
        identity = [_LAYOUT, plan, base.prefix, base.python_version, sorted(base.installed.items())]
        folder = (
            Path(cache.cache_folder(), "environments")
            / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
        )
        try:
            with _locked(folder, self._say):
                return _cached(folder) or self._build(folder, wanted, plan)
        except OSError as error:
            raise HangproofError(
                f"cannot build in {folder.parent} (set {cache.VARIABLE}): {error.strerror}"
            ) from None

    def _build(self, folder: Path, wanted: Mapping[str, str], plan: pins.Plan) -> Environment:
        self._say(f"building {label(wanted)}")
        shutil.rmtree(folder, ignore_errors=True)
        python = str(folder / "bin" / "python")
        try:
            with _installing():
                installer.create(folder, self.base.python)
                if missing := self._not_in_base(wanted, plan, python):
                    installer.install(missing, python)
            (site_packages,) = folder.glob("lib/*/site-packages")
            lines = [f"import site; site.addsitedir({path!a})\n" for path in self.base.site_packages]
            (site_packages / "zz-hangproof-base.pth").write_text("".join(lines))
            built = environments.inspect(python, list(wanted))
            _check(built, wanted, plan)
            _add_scripts(built)
            files.write_text(folder / _READY, json.dumps(dataclasses.asdict(built)))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return built

    def _not_in_base(self, wanted: Mapping[str, str], plan: pins.Plan, python: str) -> list[str]:
        """The requirements to install: all that the plan needs, less what the base has."""
        have = {name: version for name, text in self.base.installed.items() if (version := _parsed(text))}
        preferred = {name: version.public for name, version in have.items()}

        def has(name: str, text: str) -> bool:
            version = _parsed(text)
            return name in have and version in (have[name], Version(preferred[name]))

        # The installed torch may be a build that no index has, and is gigabytes in any case.
        keeps_torch = "torch" not in wanted or has("torch", wanted["torch"])
        left_out = set(map(pins.name_in, plan.bare))
        if keeps_torch:
            left_out.add("torch")
        requirements = [text for text in plan.requirements if pins.name_in(text) not in left_out]
        needed = installer.resolve(requirements, python, preferred, left_out) if requirements else {}
        return [
            f"{name} {version}" if version.startswith("@") else f"{name}=={version}"
            for name, version in {**wanted, **needed}.items()
            if not has(name, version)
        ]


def label(wanted: Mapping[str, str]) -> str:
    return ", ".join(f"{package} {version}" for package, version in wanted.items())


@contextlib.contextmanager
def _locked(folder: Path, say: Callable[[str], None]) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("waiting for another hangproof that is building the same environment")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _installing() -> Iterator[None]:
    try:
        yield
    except installer.Refused as error:
        raise Unavailable("cannot-install", str(error)) from None


def _cached(folder: Path) -> Environment | None:
    try:
        built = Environment(**json.loads((folder / _READY).read_bytes()))
        # The cache may have been moved, or cleaned in part.
        whole = built.python == str(folder / "bin" / "python")
        return built if whole and environments.inspect(built.python).locations == built.locations else None
    except (OSError, ValueError, TypeError, Unavailable):
        return None


def _check(built: Environment, wanted: Mapping[str, str], plan: pins.Plan) -> None:
    """Refuse a build in which a release is hidden by another, or rules out the torch that is there."""
    for package, version in wanted.items():
        found = built.installed.get(package, "0")
        if not Requirement(f"{package}=={version}").specifier.contains(found, True):
            raise Unavailable(
                "cannot-import", f"{package} {found} in {built.locations.get(package)} hides it"
            )
        declared = [] if f"{package}=={version}" in plan.bare else built.requires[package]
        for requirement in map(Requirement, (text for text in declared if text.startswith("torch"))):
            torch = built.installed["torch"]
            if (
                requirement.name == "torch"
                and not requirement.marker
                and not requirement.specifier.contains(torch, True)
            ):
                raise Unavailable(
                    "cannot-install", f"it needs {requirement}, not {torch}: add --with torch==VERSION"
                )


def _add_scripts(built: Environment) -> None:
    """Give it a `pytest`, a `torchrun` and so on. The base's own would start the base's Python."""
    for name, entry in built.scripts.items():
        module, _, function = (part.strip() for part in entry.partition("[")[0].partition(":"))
        script = Path(built.python).with_name(os.path.basename(name))
        if function and not script.exists():
            script.write_text(
                # A "#!" line cannot hold every path, so the shell reads this line and Python passes over it.
                f"#!/bin/sh\n'''exec' {shlex.quote(built.python)} \"$0\" \"$@\"\n' '''\n"
                f"import sys\nfrom {module} import {function.partition('.')[0]}\n"
                f"if __name__ == '__main__':\n    sys.exit({function}())\n"
            )
            script.chmod(0o755)


def _parsed(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None
