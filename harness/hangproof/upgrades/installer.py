"""Install and list releases. uv does both, so its settings for mirrors and credentials hold for both."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from packaging.version import Version

from hangproof.model.errors import HangproofError
from hangproof.upgrades import subprocesses

_PINNED = re.compile(r"^([\w.-]+)==(\S+)|^([\w.-]+) (@ \S+)", re.MULTILINE)
# A team that has a mirror has usually told only pip.
_FROM_PIP = {"PIP_INDEX_URL": ("UV_DEFAULT_INDEX", "UV_INDEX_URL"), "PIP_CERT": ("SSL_CERT_FILE",)}


class Refused(HangproofError):
    """uv could not do it. The message is its reason."""


def create(folder: Path, python: str) -> None:
    _uv("venv", "--no-project", "--python", python, str(folder))


def resolve(
    requirements: Sequence[str], python: str, preferred: Mapping[str, str], left_out: Collection[str]
) -> dict[str, str]:
    """Every package that these need, at its preferred release where that will do."""
    with tempfile.TemporaryDirectory(prefix="hangproof-uv-") as scratch:
        earlier, excludes = Path(scratch, "preferred.txt"), Path(scratch, "excludes.txt")
        earlier.write_text("".join(f"{name}=={version}\n" for name, version in preferred.items()))
        excludes.write_text("\n".join(left_out))
        return _compile(requirements, python, "--output-file", str(earlier), "--excludes", str(excludes))


def install(requirements: Sequence[str], python: str) -> None:
    _uv("pip", "install", "--python", python, "--no-deps", "--compile-bytecode", *requirements)


def latest(package: str, python: str) -> str:
    return _compile([package], python, "--no-deps", "--upgrade")[package].partition("+")[0]


def releases_between(package: str, low: Version, high: Version, python: str) -> list[Version]:
    """Oldest first, without the ends. uv has no command for this, so it is asked for the lowest, again and again."""
    found = [low]
    while found[-1] < high:
        requirement = f"{package}>={found[-1].public},!={found[-1].public}"
        options = ("--no-deps", "--universal", "--resolution=lowest")
        try:
            found.append(Version(Version(_compile([requirement], python, *options)[package]).public))
        except Refused as error:
            # It builds a source release to read it. One that will not build is still a release.
            unbuilt = re.search(rf"[Ff]ailed to .*?`{re.escape(package)}==([^`]+)`", str(error))
            if not unbuilt:
                raise
            found.append(Version(unbuilt[1]))
    return [version for version in found if low < version < high]


def _compile(requirements: Sequence[str], python: str, *options: str) -> dict[str, str]:
    with tempfile.NamedTemporaryFile("w", prefix="hangproof-uv-", suffix=".in") as wanted:
        print(*requirements, sep="\n", file=wanted, flush=True)
        printed = _uv(
            "pip", "compile", wanted.name, "--python", python, "--no-header", "--no-annotate", *options
        )
    return {name or linked: version or link for name, version, linked, link in _PINNED.findall(printed)}


def _uv(*args: str) -> str:
    env = {**os.environ, "UV_PYTHON_DOWNLOADS": "never"}
    for theirs, ours in _FROM_PIP.items():
        if theirs in env and env.keys().isdisjoint(ours):
            env[ours[0]] = env[theirs]
    done = subprocesses.run([_program(), "--color=never", "--no-progress", *args], env=env)
    if done.status:
        reason = done.err[max(done.err.find("error:"), done.err.find("\N{MULTIPLICATION SIGN}"), 0) :]
        words = re.sub(r"[\u00d7\u2500-\u25ff]|^error:", " ", reason.partition("hint:")[0]).split()
        raise Refused(" ".join(words).replace(" cause:", ":")[:700] or f"uv ended with status {done.status}")
    return done.out


def _program() -> str:
    try:
        from uv import find_uv_bin

        return find_uv_bin()
    except (ImportError, FileNotFoundError):
        if found := shutil.which("uv"):
            return found
    raise HangproofError("uv builds the environments, and is missing: pip install uv")
