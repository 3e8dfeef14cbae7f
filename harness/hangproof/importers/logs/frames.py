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
    tqdm wandb tensorboard hydra click ray triton requests urllib3 sympy mpmath scipy networkx sklearn pyarrow cv2
    botocore boto3 s3fs aiohttp httpx httpcore jinja2 yaml pydantic omegaconf tokenizers diffusers timm""".split()
)
# A user's own module may be named as one of Python's rarer ones is.
_OF_PYTHON = sys.stdlib_module_names - {"code", "profile", "trace", "types", "platform", "parser", "this"}
_TORCH_SOURCE = re.compile(r"/torch/(distributed|nn|autograd|cuda|utils|optim|multiprocessing|_tensor)\b")
_LAUNCHER = re.compile(r"/bin/(torchrun|accelerate|deepspeed)$")


@functools.lru_cache(maxsize=4096)
def printed_frame(file: str, line: int, function: str) -> Frame:
    path, function = file.replace("\\", "/"), sys.intern(function.rpartition(".")[2])  # py-spy adds the class
    top = path.partition("/")[0].removesuffix(".py")
    if top in _PACKAGES or top in _OF_PYTHON:
        return Frame(file, line, function, top if top in _PACKAGES else "python")
    if _TORCH_SOURCE.search(path) or _LAUNCHER.search(path):
        return Frame(file, line, function, "torch")
    return Frame(file, line, function, frame_at(path, line, function).library)
