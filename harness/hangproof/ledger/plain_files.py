"""Read a run folder's files. It may have come from anywhere: a pipe would block, and a huge file fill the memory."""

from __future__ import annotations

import errno
import json
import os
import stat
from typing import Any

MAX_JSON_BYTES = 256 << 20


def read(path: str | os.PathLike[str], most: int, offset: int = 0) -> bytes:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "it is not a plain file")
        return os.pread(fd, min(max(status.st_size - offset, 0), most), offset)
    finally:
        os.close(fd)


def read_json(path: str | os.PathLike[str]) -> Any:
    if os.path.getsize(path) > MAX_JSON_BYTES:
        raise OSError(errno.EFBIG, f"it is larger than {MAX_JSON_BYTES >> 20} MiB")
    return json.loads(read(path, MAX_JSON_BYTES))
