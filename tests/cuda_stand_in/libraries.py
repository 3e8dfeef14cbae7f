"""Build the libraries that a CUDA build of torch loads in place of NVIDIA's.

All the code is in one library, the model. Each of NVIDIA's libraries is an empty one of the same name that
depends on the model, so the dynamic linker finds every function there.
"""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
RUNTIME = "libcudart.so.13"
_MODEL = "libcuda_stand_in.so"
# torch opens these by name. That works without a search path once they are loaded, so the runtime loads them.
_DRIVER = ("libcuda.so.1", "libnvidia-ml.so.1")
_NVIDIA_LIBRARY = ("libcu", "libnv", "libnccl")
_NVIDIA_VERSION = ("libcu", "libnv", "NVSHMEM")
_NVIDIA_FUNCTION_WITHOUT_VERSION = ("nccl", "cuFile", "cusparseLt", "nvshmem")


def needed_by(torch: Path) -> set[str]:
    """The names of NVIDIA's libraries that the torch in that folder links to."""
    sections = _output("readelf", "--dynamic", *torch.glob("lib/*.so"))
    return {
        name for name in re.findall(r"\(NEEDED\).*\[(.+)\]", sections) if name.startswith(_NVIDIA_LIBRARY)
    }


def build(torch: Path, headers: Path) -> None:
    """Put the libraries where that torch looks for NVIDIA's wheels."""
    functions, versions = _imported_by(torch)
    with tempfile.TemporaryDirectory() as temporary:
        work, built = Path(temporary), Path(temporary, "lib")
        built.mkdir()
        (work / "stubs.cpp").write_text('#include "support.h"\n' + "".join(map(_stub, sorted(functions))))
        objects = _compile([*SOURCES.glob("*/*.cpp"), work / "stubs.cpp"], headers, work)
        _link(built / _MODEL, *objects, "-pthread", "-ldl", "-Wl,--no-undefined")

        # The dynamic linker checks that a library declares the symbol versions that torch was linked to.
        (work / "versions.map").write_text("".join(f"{version} {{}};\n" for version in sorted(versions)))
        for name in [*_DRIVER, *sorted(needed_by(torch).difference(_DRIVER))]:
            dependencies = [built / other for other in (_MODEL, *(_DRIVER if name == RUNTIME else ()))]
            _link(built / name, f"-Wl,--version-script={work / 'versions.map'}", *dependencies)

        installed = torch.parent / "nvidia/cu13/lib"
        shutil.rmtree(installed, ignore_errors=True)  # overwriting a library would crash those who use it
        shutil.copytree(built, installed)


def _imported_by(torch: Path) -> tuple[set[str], set[str]]:
    """The functions that torch takes from NVIDIA's libraries, and their symbol versions."""
    symbols = _output("nm", "--dynamic", "--undefined-only", *torch.glob("lib/*.so"))
    functions, versions = set(), set()
    for name, version in re.findall(r"^ +\w (\w+)@?(.*)$", symbols, re.MULTILINE):
        if version.startswith(_NVIDIA_VERSION):
            functions.add(name)
            versions.add(version)
        elif not version and name.startswith(_NVIDIA_FUNCTION_WITHOUT_VERSION):
            functions.add(name)
    return functions, versions


def _stub(name: str) -> str:
    """What a function does unless the model defines it.

    Most report success. NCCL's end the process, as a collective that did nothing could let a wrong test pass.
    """
    body = f'stand_in::give_up("{name} is not modelled");' if name.startswith("nccl") else "return 0;"
    return f'extern "C" __attribute__((weak)) long {name}() {{ {body} }}\n'


def _compile(sources: list[Path], headers: Path, work: Path) -> list[Path]:
    flags = ["-std=c++17", "-O1", "-Wall", "-Wextra", "-fPIC", "-iquote", SOURCES]
    flags += [f"-isystem{folder}" for folder in headers.glob("nvidia/*/include")]

    def compile_one(source: Path) -> Path:
        result = work / f"{source.parent.name}-{source.stem}.o"
        _output("g++", *flags, "-c", source, "-o", result)
        return result

    with ThreadPoolExecutor(max_workers=2) as pool:
        return list(pool.map(compile_one, sources))


def _link(library: Path, *inputs: str | Path) -> None:
    flags = [f"-Wl,-soname,{library.name}", "-Wl,-rpath,$ORIGIN", "-Wl,--no-as-needed"]
    _output("g++", "-shared", *flags, *inputs, "-o", library)


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout
