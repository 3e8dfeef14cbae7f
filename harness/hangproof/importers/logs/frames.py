"""Frames that were printed on another machine, where their files may not be to hand."""

from __future__ import annotations

import functools
import re
import sys

from hangproof.model.frames import Frame, frame_at

MOST_FRAMES = 300
# py-spy cuts a path down to the package, so only the name can tell a library from the user's code.
_PACKAGES = frozenset(
    """torch torchvision torchmetrics lightning pytorch_lightning lightning_fabric lightning_utilities
    transformers accelerate deepspeed peft trl huggingface_hub safetensors fsspec filelock numpy pandas PIL
    tqdm wandb tensorboard hydra click ray triton requests urllib3""".split()
)
# A user's own module may be named as one of Python's rarer ones is, such as `code` or `profile`.
_OF_PYTHON = frozenset(
    """threading queue runpy selectors socket ssl subprocess contextlib functools shutil multiprocessing
    concurrent asyncio logging importlib http urllib json ctypes pickle pathlib zipfile""".split()
)
_TORCH_SOURCE = re.compile(r"/torch/(distributed|nn|autograd|cuda|utils|optim|multiprocessing|_tensor)\b")
_LAUNCHER = re.compile(r"/bin/(torchrun|accelerate|deepspeed)$")


@functools.lru_cache(maxsize=4096)
def printed_frame(file: str, line: int, function: str) -> Frame:
    path, function = file.replace("\\", "/"), sys.intern(function)
    top = path.partition("/")[0].removesuffix(".py")
    if top in _PACKAGES or top in _OF_PYTHON:
        return Frame(file, line, function, top if top in _PACKAGES else "python")
    if _TORCH_SOURCE.search(path) or _LAUNCHER.search(path):
        return Frame(file, line, function, "torch")
    return Frame(file, line, function, frame_at(path, line, function).library)
