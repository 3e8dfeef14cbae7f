"""The compiled part of the recorder. It is optional, as it has to be built for each torch on the user's machine."""

from __future__ import annotations

import _thread
import importlib.machinery
import importlib.util
import os
import zlib
from typing import Any

from hangproof.ledger import records
from hangproof.model.cache import cache_folder

SWITCH = "HANGPROOF_COMPILED"  # 0 leaves it unused
SOURCE = os.path.join(os.path.dirname(__file__), "repeats.cpp")
PYTHON_KEY = "TESTING_ONLY_GenericMode"  # where the Python kernels go, once it has taken their place
module: Any = None


def path_for(torch: Any) -> str:
    """It differs for each source, Python and build of torch."""
    library = os.stat(os.path.join(os.path.dirname(torch.__file__), "version.py"))
    build = f"{os.path.realpath(torch.__file__)} {torch.version.git_version} {library.st_mtime_ns}"
    with open(SOURCE, "rb") as source:
        name = f"{torch.__version__}-{zlib.crc32(source.read()):08x}-{zlib.crc32(os.fsencode(build)):08x}"
    return os.path.join(
        cache_folder(), "recorders", name, "repeats" + importlib.machinery.EXTENSION_SUFFIXES[0]
    )


def load(torch: Any, recording: object, kernels: object) -> None:
    """Set `module`, if it has been built and loads. The Python recorder does the same job without it."""
    global module
    try:
        if os.environ.get(SWITCH) == "0" or not os.path.exists(path := path_for(torch)):
            return
        spec = importlib.util.spec_from_file_location("repeats", path)
        assert spec
        loaded = importlib.util.module_from_spec(spec)
    except (OSError, ImportError):
        return
    kinds = (records.CALLED, records.ACCEPTED, records.WAITING, records.RETURNED, records.HELD)
    shared = (vars(recording), vars(kernels), vars(torch.distributed.distributed_c10d), _thread._count)
    if loaded.share(*shared) == (*kinds, records.CAPACITY, records.RECORD.size):
        module = loaded
