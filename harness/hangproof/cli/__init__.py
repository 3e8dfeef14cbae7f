"""The `hangproof` command."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence

from hangproof.model.errors import HangproofError


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr is: the locale may not be UTF-8
    try:
        if sys.platform != "linux":
            raise HangproofError(f"hangproof runs on Linux, not on {sys.platform}")
        from hangproof.cli import parser

        options = parser.parse(sys.argv[1:] if argv is None else list(argv))
        return int(options.command(options))
    except HangproofError as error:
        from hangproof.report.escaping import printable

        print(printable(f"error: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    finally:
        _drop_unwritable_output()
        if argv is None:  # the process ends next, and its last collections would take longer than the verdict
            gc.freeze()


def _drop_unwritable_output() -> None:
    """After `| head` has gone, the interpreter's last flush would replace our status with 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with contextlib.suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
