"""Leave what a rank's function returned in a file, for `Verdict.results`."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from typing import Any

from hangproof.model.results import PROBLEM, VALUE


def save(value: object, folder: str, rank: int) -> None:
    """A value that cannot be saved does not fail the job: most callers never ask for it."""
    stem = os.path.join(folder, str(rank))
    try:
        with open(stem, "wb") as file:
            _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
        os.rename(stem, stem + VALUE)  # a rank may be killed at any point
    except Exception as error:
        with contextlib.suppress(OSError):
            os.unlink(stem)  # it may have filled the disk
        with contextlib.suppress(OSError), open(stem + PROBLEM, "w", errors="replace") as problem:
            problem.write(f"{type(error).__name__}: {error}")


class _Pickler(pickle.Pickler):
    """Brings tensors to the CPU. The caller may see other GPUs than the rank, or none."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        # A Parameter is pickled as a plain tensor, which comes here in its turn.
        if torch is None or not isinstance(value, torch.Tensor) or isinstance(value, torch.nn.Parameter):
            return NotImplemented
        if type(value).__name__ == "AsyncCollectiveTensor":  # its collective may still be running
            plain = value.wait()
        elif value.device.type in ("cpu", "meta"):
            return NotImplemented
        else:
            plain = value
        return plain.detach().cpu().requires_grad_(value.requires_grad).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
