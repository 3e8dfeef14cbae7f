"""Make a venv in which a CUDA build of torch runs on the stand-in. `make stand-in` runs this.

The venv holds only torch and the stand-in. It borrows all other packages from the Python that runs this script.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import libraries

_OPERATORS = "cuda_stand_in_operators"
_SELF_TEST = """
import torch
assert "stand-in" in torch.cuda.get_device_name(), torch.cuda.get_device_name()
assert torch.ones(3, device="cuda").sum().item() == 3
print("torch", torch.__version__, "runs on the CUDA stand-in")
"""


class Environment:
    """The venv that is being built."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.bin = root / "bin"
        self.python = self.bin / "python"
        self.packages = root / "lib" / f"python{sysconfig.get_python_version()}" / "site-packages"
        self.torch = self.packages / "torch"
        self.link_to_borrowed = self.packages / "borrowed.pth"


def install_torch(environment: Environment, release: str) -> None:
    """Download torch, unless an earlier build got that far."""
    pinned = libraries.SOURCES / f"requirements-{release}.txt"
    requirement = pinned.read_text() if pinned.exists() else f"torch=={release}\n"
    requirement = requirement.replace("==", "===")  # or pip would prefer a `+cpu` build, where it finds one
    wanted, installed = environment.root / "torch-wanted.txt", environment.root / "torch-installed.txt"
    if not installed.exists() or installed.read_text() != requirement:
        venv.create(environment.root, clear=True, symlinks=True)
    elif release != "newest":
        return
    installed.unlink(missing_ok=True)
    wanted.write_text(requirement)
    environment.link_to_borrowed.unlink(missing_ok=True)  # pip must not see the other torch
    pip = [sys.executable, "-m", "pip", "--python", environment.python]
    # torch's dependencies are gigabytes of NVIDIA's libraries.
    subprocess.run([*pip, "install", "--quiet", "--no-compile", "--no-deps", "-U", "-r", wanted], check=True)
    if libraries.RUNTIME not in libraries.needed_by(environment.torch):
        sys.exit("The stand-in needs a CUDA 13 build of torch. Does pip use an index of CPU builds?")
    wanted.rename(installed)


def install_operators(environment: Environment) -> None:
    shutil.copyfile(libraries.SOURCES / "operators.py", environment.packages / f"{_OPERATORS}.py")
    start_up, line = environment.torch / "__init__.py", f"import {_OPERATORS} as _{_OPERATORS}\n"
    if line not in start_up.read_text(encoding="utf-8"):
        with start_up.open("a", encoding="utf-8") as file:
            file.write(line)


def borrow_packages(environment: Environment) -> None:
    """They come after the venv's own on sys.path. Unlike a plain path, `addsitedir` follows their .pth files."""
    environment.link_to_borrowed.write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    )


def borrow_commands(environment: Environment) -> None:
    """Scripts are copied, to run on the venv's Python. Programs such as py-spy are linked."""
    lender = Path(sysconfig.get_path("scripts"))
    for command in lender.iterdir():
        if command.is_dir() or command.name.lower().startswith(("python", "activate")):
            continue
        own = environment.bin / command.name
        own.unlink(missing_ok=True)
        with command.open("rb") as file:
            is_script = file.read(2) == b"#!"
        if is_script:
            write_script(own, command.read_text().replace(str(lender / "python"), str(environment.python)))
        else:
            own.symlink_to(command)


def write_script(path: Path, text: str) -> None:
    path.write_text(text)
    path.chmod(0o755)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", help="of torch, or `newest`")
    parser.add_argument("folder", type=Path, help="for the venv; it may be emptied")
    parser.add_argument("headers", type=Path, help="where requirements-headers.txt is installed")
    arguments = parser.parse_args()

    environment = Environment(arguments.folder.absolute())
    install_torch(environment, arguments.release)
    libraries.build(environment.torch, arguments.headers)
    install_operators(environment)
    borrow_packages(environment)
    borrow_commands(environment)
    # hangproof looks for GPUs only where this exists, and asks it who uses them. The answer is nobody.
    write_script(environment.bin / "nvidia-smi", "#!/bin/sh\n")
    one_gpu = {"STAND_IN_GPUS": "1", "CUDA_VISIBLE_DEVICES": "0"}
    subprocess.run([environment.python, "-c", _SELF_TEST], check=True, env=os.environ | one_gpu)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:  # it has said what went wrong
        sys.exit(f"The stand-in was not built: {error.cmd[0]} ended with status {error.returncode}.")
