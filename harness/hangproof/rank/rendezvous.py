"""Read the arguments of torch's `rendezvous`, before it blocks."""

from __future__ import annotations

import os
from urllib.parse import parse_qs, urlparse


def seat(url: object, rank: int, world_size: int) -> tuple[int, int] | None:
    """The rank and world size that torch will use; None where it will raise instead."""
    try:
        query = parse_qs(urlparse(str(url)).query)
        found = [
            int(given if given != -1 else query[name][0] if name in query else os.environ[name.upper()])
            for name, given in (("rank", rank), ("world_size", world_size))
        ]
    except (KeyError, TypeError, ValueError):
        return None
    return (found[0], found[1]) if 0 <= found[0] < found[1] else None


def address(url: object) -> str:
    scheme, _, rest = str(url).partition("://")
    if scheme != "env":
        return rest.partition("?")[0].rpartition("@")[2]
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    return f"{host}:{port}" if host and port else ""
