"""Files without a name."""

from __future__ import annotations

import os


def anonymous_file(name: str) -> int:
    """A descriptor, whose link in /proc ends in `name` and " (deleted)"."""
    if hasattr(os, "memfd_create"):  # conda's Pythons are built without it
        return os.memfd_create(name)
    folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else os.environ.get("TMPDIR", "/tmp")
    path = os.path.join(folder, os.urandom(8).hex() + name)
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    return fd
