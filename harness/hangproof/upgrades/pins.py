"""From the releases that were asked for to all that has to be installed. The data is in `pins.toml`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from hangproof.model.choices import check_choice
from hangproof.model.errors import UsageError
from hangproof.upgrades import files
from hangproof.upgrades.choices import package_name

_OWN = Path(__file__).with_name("pins.toml")


class Pin(msgspec.Struct):
    """One `[[pin]]` table. docs/upgrades.md explains the keys."""

    package: str
    versions: str = ""
    python: str = ""
    install: tuple[str, ...] = ()
    if_installed: tuple[str, ...] = ()
    dependencies: bool | None = None

    def applies_to(self, version: str, python: str) -> bool:
        on_release = SpecifierSet(self.versions).contains(version, prereleases=True)
        return on_release and SpecifierSet(self.python).contains(python, prereleases=True)


class Plan(NamedTuple):
    requirements: list[str]
    bare: list[str]  # installed without their dependencies


def load(own_files: Sequence[Path] = ()) -> list[Pin]:
    """Our pins and then the user's, as later ones win."""
    return [pin for path in (_OWN, *own_files) for pin in _read(path)]


def plan(wanted: Mapping[str, str], pins: Sequence[Pin], python: str, installed: Collection[str]) -> Plan:
    """What to install for these releases, on a Python of this version that has these packages."""
    requirements: dict[str, str] = {}
    resolves = dict.fromkeys(wanted, True)
    for pin in pins:
        version = wanted.get(pin.package)
        if version and pin.applies_to(version, python):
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
        tables = msgspec.toml.decode(text)
        if tables.keys() - {"pin"} or not isinstance(tables.get("pin", []), list):
            raise UsageError("it may have only [[pin]] tables")
        return [_pin(table, f"pin {number}") for number, table in enumerate(tables.get("pin", []), start=1)]
    except (UsageError, msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"cannot use the pins file {path}: {error}") from None


def _pin(table: Any, place: str) -> Pin:
    try:
        if not isinstance(table, dict) or "package" not in table:
            raise UsageError("it names no package")
        for key in table:
            check_choice("key", key, Pin.__struct_fields__)  # unlike msgspec, it suggests the nearest key
        pin = msgspec.convert(table, Pin)
        for text in (*pin.install, *pin.if_installed):
            Requirement(text.replace("{version}", "1"))
        for text in (pin.versions, pin.python):
            SpecifierSet(text)
        return msgspec.structs.replace(pin, package=package_name(pin.package))
    except (UsageError, msgspec.ValidationError, InvalidRequirement, InvalidSpecifier) as error:
        raise UsageError(f"{place}: {error}") from None
