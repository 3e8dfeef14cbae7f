"""Read the arguments of torch's `rendezvous`, before it blocks."""

from __future__ import annotations

import os
from urllib.parse import parse_qs, urlparse


def identity(url: object, rank: int, world_size: int) -> tuple[int, int] | None:
    """The rank and world size that torch will use; None where it will raise instead."""
    try:
        query = parse_qs(urlparse(str(url)).query)
        if rank == -1:
            rank = int(query["rank"][0] if "rank" in query else os.environ["RANK"])
        if world_size == -1:
            world_size = int(query["world_size"][0] if "world_size" in query else os.environ["WORLD_SIZE"])
        rank, world_size = int(rank), int(world_size)
    except (KeyError, TypeError, ValueError):
        return None
    return (rank, world_size) if 0 <= rank < world_size else None


def address(url: object) -> str:
    """Where the ranks meet, without any password or query."""
    scheme, _, rest = str(url).partition("://")
    if scheme != "env":
        return rest.partition("?")[0].rpartition("@")[2]
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    return f"{host}:{port}" if host and port else ""
