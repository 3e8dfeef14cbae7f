"""See what imports do with the environment."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

# Otherwise `torch.cuda.is_available()` starts the driver, which a forked child then cannot use.
NO_CUDA_DRIVER = "PYTORCH_NVML_BASED_CUDA_CHECK"


@contextlib.contextmanager
def watched(
    read: Callable[[str], object],
    written: Callable[[str, str | None], object],
    listed: Callable[[], object] = lambda: None,
) -> Iterator[None]:
    """Report each use of `os.environ`. `written` gets None for a variable that is removed."""
    being_copied: list[str] = []  # a copy of the whole environment says nothing about any one variable
    plain = type(os.environ)

    class Watched(plain):  # type: ignore[misc,valid-type]
        def __iter__(self) -> Iterator[str]:
            names = list(super().__iter__())
            being_copied[:] = reversed(names)
            listed()
            return iter(names)

        def __getitem__(self, name: str) -> str:
            if being_copied[-1:] == [name]:
                being_copied.pop()
            else:
                being_copied.clear()
                read(name)
            return str(super().__getitem__(name))

        def __setitem__(self, name: str, value: str) -> None:
            super().__setitem__(name, value)
            written(name, value)

        def __delitem__(self, name: str) -> None:
            super().__delitem__(name)
            written(name, None)

    os.environ.__class__ = Watched
    try:
        yield
    finally:
        os.environ.__class__ = plain
