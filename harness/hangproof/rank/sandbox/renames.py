"""In a trial's mount namespace, let Python rename what it could rename on the real disk.

overlayfs refuses to move a file to another overlay, and in a user namespace to rename a folder that was there
before. `mv` and `shutil.move` then copy by themselves, but `os.rename` does not.
"""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

from hangproof.rank.rebinding import wrap_everywhere


def install() -> None:
    wrap_everywhere(os, {"rename": _rename, "replace": _rename})


def _rename(original: Callable[..., None], src: Any, dst: Any, **options: Any) -> None:
    try:
        return original(src, dst, **options)
    except OSError as error:
        if error.errno != errno.EXDEV or any(options.values()):
            raise
    source, target = os.fsdecode(src), os.path.abspath(os.fsdecode(dst))
    is_folder = os.path.isdir(source) and not os.path.islink(source)
    with tempfile.TemporaryDirectory(prefix=".", dir=os.path.dirname(target)) as beside:
        copy = os.path.join(beside, "copy")
        if is_folder:
            shutil.copytree(source, copy, symlinks=True)
        else:
            shutil.copy2(source, copy, follow_symlinks=False)
        original(copy, target)
    return shutil.rmtree(source) if is_folder else os.remove(source)
