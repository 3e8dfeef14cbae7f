"""`launcher.py N PYTHON ARGS...` starts N ranks in a Python that is too old for the fork server, or for torchrun."""

from __future__ import annotations

import os
import socket
import subprocess
import sys


def main(nproc: int, argv: list[str]) -> int:
    # Holding the port, without listening, keeps it from other jobs. Rank 0 can still bind it for its store.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        shared = {
            "OMP_NUM_THREADS": "1",
            **os.environ,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(reserved.getsockname()[1]),
            "GROUP_RANK": "0",
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(nproc)),
        }
        ranks = [
            subprocess.Popen(argv, env={**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)})
            for rank in range(nproc)
        ]
        running = {rank.pid for rank in ranks}
        while running:
            pid, status = os.waitpid(-1, 0)
            running.discard(pid)
            if status:
                return 1  # the watch that we run under ends the others
    return 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
