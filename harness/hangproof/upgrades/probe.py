"""Run by another Python, of 3.8 or later: import the packages that are named, and describe the environment."""

from __future__ import annotations

import importlib
import importlib.metadata
import json
import os
import platform
import re
import site
import sys


def describe(packages: list[str]) -> dict[str, object]:
    found: dict[str, importlib.metadata.Distribution] = {}
    for distribution in importlib.metadata.distributions():  # the first of a name is the one that is imported
        if name := distribution.metadata["Name"]:
            found.setdefault(re.sub(r"[-_.]+", "-", name).lower(), distribution)
    for package in packages:
        for module in _modules(package, found[package]) if package in found else []:
            importlib.import_module(module)
    folders = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
    entries = (entry for distribution in found.values() for entry in distribution.entry_points)
    return {
        "python_version": platform.python_version(),
        "prefix": sys.prefix,
        "site_packages": [folder for folder in folders if os.path.isdir(folder)],
        "installed": {name: distribution.version for name, distribution in found.items()},
        "locations": {name: str(distribution.locate_file("")) for name, distribution in found.items()},
        "requires": {name: found[name].requires or [] for name in packages if name in found},
        "scripts": {entry.name: entry.value for entry in entries if entry.group == "console_scripts"},
    }


def _modules(package: str, distribution: importlib.metadata.Distribution) -> list[str]:
    tops = {file.parts[0].partition(".")[0] for file in distribution.files or [] if file.suffix == ".py"}
    public = sorted(top for top in tops if top.isidentifier() and not top.startswith(("_", "test")))
    own = package.replace("-", "_")
    return [own] if own in public or not distribution.files else public[:1]


if __name__ == "__main__":
    sys.path.pop(0)  # this folder
    sys.stdout.write("\n" + json.dumps(describe(sys.argv[1:])) + "\n")
    sys.stdout.flush()
    os._exit(0)  # taking torch down again is slow
