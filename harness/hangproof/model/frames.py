"""Stack frames, and whose code they are in."""

from __future__ import annotations

import functools
import os
import re
from typing import NamedTuple, Tuple  # noqa: UP035

# Packages that a user calls but does not write. Any other code is the user's, installed or not.
LIBRARIES = frozenset(
    "torch torchmetrics torchvision torchdata torchao functorch numpy tqdm fsspec typing_extensions "
    "lightning pytorch_lightning lightning_fabric lightning_utilities "
    "accelerate transformers datasets deepspeed fairscale apex ignite composer ray hydra click typer fire "
    "torchrun timm peft trl diffusers mmengine monai megatron torchtitan torchrec detectron2 fastai "
    "tensorboard tensorboardX wandb mlflow absl rich loguru filelock huggingface_hub "
    "pytest _pytest pluggy xdist execnet pytest_timeout pytest_cov coverage hypothesis hangproof".split()
)
COPY_FOLDER = "hangproof-copy"  # a hunt may run the job in a copy, which has its absolute path below this
_COPIED = re.compile(rf"/[^=]*/{COPY_FOLDER}(?=/)")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/.]+)")
_STDLIB = os.path.dirname(os.__file__) + os.sep
_ANY_STDLIB = re.compile(r"/lib(64)?/python3\.\d+t?/")  # a watched job may run another Python


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    library: str = ""  # empty for the user's code

    @property
    def identity(self) -> tuple[str, int | str]:
        """What makes two frames the same place. Libraries branch on the rank in ways that mean nothing."""
        return (self.file, self.function if self.library else self.line)


Stack = Tuple[Frame, ...]  # noqa: UP006  Outermost first. Python 3.8 loads this too.


def user_frames(stack: Stack) -> Stack:
    return tuple(frame for frame in stack if not frame.library)


def innermost_user_frame(stack: Stack) -> Frame | None:
    return next((frame for frame in reversed(stack) if not frame.library), None)


def without_own_frames(frames: list[Frame]) -> Stack:
    """A live stack without hangproof's frames, and those of the `python -c` that started it."""
    start = next((i for i, f in enumerate(frames) if f.library not in ("hangproof", "generated")), 0)
    return tuple(frame for frame in frames[start:] if frame.library != "hangproof")


def frame_at(file: str, line: int | None, function: str) -> Frame:
    """A frame of a file on this machine."""
    file = before_copying(file)
    return Frame(file, line or 0, function, _library_of(file))


def before_copying(path: str) -> str:
    """The user's own path, for one in a hunt's copy of the working folder."""
    return _COPIED.sub("", path) if COPY_FOLDER in path else path


@functools.lru_cache(maxsize=4096)
def _library_of(file: str) -> str:
    if installed := _INSTALLED.match(file):
        return installed[1] if installed[1] in LIBRARIES else ""
    if file.startswith((_STDLIB, "<frozen ")) or _ANY_STDLIB.search(file):
        return "python"
    if file.startswith("<") or "/torchinductor_" in file:
        return "generated"
    if os.path.dirname(file).endswith("/bin") and os.path.basename(file) in LIBRARIES:
        return os.path.basename(file)
    package, folder = "", os.path.dirname(file)  # an editable install has no telling path
    while os.path.isfile(os.path.join(folder, "__init__.py")) and os.path.basename(folder):
        folder, package = os.path.split(folder)
    return package if package in LIBRARIES else ""
