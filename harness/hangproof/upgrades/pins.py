"""From the releases that were asked for to all that has to be installed. The data is in `pins.toml`."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from hangproof.model.choices import check_choice
from hangproof.model.errors import UsageError
from hangproof.upgrades import files
from hangproof.upgrades.choices import package_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_OWN = Path(__file__).with_name("pins.toml")
_KEYS = {
    "package": (str, "a name in quotes"),
    "versions": (str, 'a range such as "<2.3"'),
    "python": (str, 'a range such as ">=3.9"'),
    "install": (list, "a list of requirements"),
    "if_installed": (list, "a list of requirements"),
    "dependencies": (bool, "true or false"),
}


class Pin(NamedTuple):
    package: str
    versions: SpecifierSet
    python: SpecifierSet
    install: list[str]
    if_installed: list[str]
    dependencies: bool | None


class Plan(NamedTuple):
    requirements: list[str]
    bare: list[str]  # installed without their dependencies


def load(own_files: Sequence[Path] = ()) -> list[Pin]:
    return [pin for path in (_OWN, *own_files) for pin in _read(path)]


def plan(wanted: Mapping[str, str], pins: Sequence[Pin], python: str, installed: Collection[str]) -> Plan:
    requirements: dict[str, str] = {}
    resolves = dict.fromkeys(wanted, True)
    for pin in pins:
        version = wanted.get(pin.package)
        if version and pin.versions.contains(version, True) and pin.python.contains(python, True):
            if pin.dependencies is not None:
                resolves[pin.package] = pin.dependencies
            for text in (*pin.install, *pin.if_installed):
                requirement = text.replace("{version}", version)
                name = name_in(requirement)
                if name not in wanted and (text in pin.install or name in installed):
                    requirements[name] = requirement
    asked = {name: f"{name}=={version}" for name, version in wanted.items()}
    return Plan(
        [*(asked[name] for name in wanted if resolves[name]), *requirements.values()],
        [asked[name] for name in wanted if not resolves[name]],
    )


def name_in(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def _read(path: Path) -> list[Pin]:
    text = files.read_text(path, "pins file")
    try:
        tables = tomllib.loads(text)
        if tables.keys() - {"pin"} or not isinstance(tables.get("pin", []), list):
            raise UsageError("it may have only [[pin]] tables")
        return [_pin(table, number) for number, table in enumerate(tables.get("pin", []), start=1)]
    except (ValueError, RecursionError) as error:
        raise UsageError(f"cannot use the pins file {path}: {error}") from None


def _pin(table: Any, number: int) -> Pin:
    try:
        if not isinstance(table, dict) or "package" not in table:
            raise UsageError("it names no package")
        for key, value in table.items():
            check_choice("key", key, _KEYS)
            if not isinstance(value, _KEYS[key][0]):
                raise UsageError(f"{key} must be {_KEYS[key][1]}")
        install, if_installed = (
            [str(text) for text in table.get(key, [])] for key in ("install", "if_installed")
        )
        for text in (*install, *if_installed):
            name_in(text.replace("{version}", "1"))
        ranges = (SpecifierSet(table.get(key, "")) for key in ("versions", "python"))
        return Pin(
            package_name(table["package"]),
            next(ranges),
            next(ranges),
            install,
            if_installed,
            table.get("dependencies"),
        )
    except (UsageError, InvalidRequirement, InvalidSpecifier) as error:
        raise UsageError(f"pin {number}: {error}") from None
