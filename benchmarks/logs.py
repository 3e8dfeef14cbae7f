"""`hangproof explain` on logs of 1 GB, beside only reading the same file, and beside grep."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.common import HANGPROOF, compare, measured_alone

_BYTES, _BLOCK, _RANKS, _CULPRIT = 10**9, 1 << 20, 8, 5
_READING = (
    "import sys\nwith open(sys.argv[1], errors='replace', newline='') as f:\n    while f.read(1 << 18): pass"
)


def _timeout(rank: int, seq: int, size: int = 1024) -> str:
    return (
        f"[rank{rank}]:[E114 17:26:48.347745889 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught "
        f"collective operation timeout: WorkNCCL(SeqNum={seq}, OpType=ALLREDUCE, NumelIn={size}, "
        f"NumelOut={size}, Timeout(ms)=600000) ran for 600068 milliseconds before timing out.\n"
    )


def _traceback(number: int) -> str:
    return (
        f'Traceback (most recent call last):\n  File "/job/data.py", line {number % 500}, in load\n'
        f"    return fetch(url)\nOSError: shard {number} is not there\nretrying\n"
    )


_FAILURE = "".join(_timeout(rank, 1, 768 if rank == _CULPRIT else 1024) for rank in range(_RANKS))
_FORMS: dict[str, Callable[[int], str]] = {
    "ordinary lines": lambda n: f"2025-01-14 17:26:48 INFO [rank {n % _RANKS}] step {n} loss 0.871 lr 3e-4\n",
    "progress bars, with no line feed": lambda n: (
        f"\repoch 1: 98%|█████████ | {n}/240 [35:24<00:36, 9.00s/it]"
    ),
    "one endless line": lambda n: f"{n} ",
    "a flood of timeouts": lambda n: _timeout(n % _RANKS, 2 + n // _RANKS),
    "a flood of tracebacks": _traceback,
}


def large_logs(scratch: Path) -> None:
    log = scratch / "job.log"
    for form, piece in _FORMS.items():
        _write(log, piece)
        commands = {
            "reading it in Python": ([sys.executable, "-c", _READING, str(log)], ""),
            "grep -c Watchdog": (["grep", "-c", "Watchdog", str(log)], ""),
            "hangproof explain": ([*HANGPROOF, "explain", str(log)], f"HANG (certain): rank {_CULPRIT} "),
        }
        results = {name: _measure(*command) for name, command in commands.items()}
        compare(f"1 GB of {form}", {name: [each[0]] for name, each in results.items()}, "s")
        print(f"  peak memory of explain: {results['hangproof explain'][1]:.0f} MB", flush=True)
        log.unlink()


def _write(log: Path, piece: Callable[[int], str]) -> None:
    """One block of 16 MB, again and again, and then the failure."""
    block, number = bytearray(), 0
    while len(block) < 16 * _BLOCK:
        block += piece(number).encode()
        number += 1
    with log.open("wb") as file:
        while file.tell() < _BYTES:
            file.write(block)
        file.write(_FAILURE.encode())


def _measure(argv: list[str], expected: str) -> tuple[float, float]:
    printed, seconds, megabytes = measured_alone(argv)
    if not printed.startswith(expected):
        raise SystemExit(f"the generated log was misjudged: {printed[:300]}")
    return seconds, megabytes
