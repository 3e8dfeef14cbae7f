"""Measure hangproof beside its peers, in one run. Usage: python -m benchmarks [NAME...]"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import attaching, dumps, judging, launching, logs, naming, overhead

BENCHMARKS: dict[str, Callable[[Path], None]] = {
    "tests": launching.further_tests,
    "imports": launching.real_imports,
    "cold": launching.cold_run,
    "verdict": launching.verdict_delay,
    "recording": overhead.recording_cost,
    "backward": overhead.backward_cost,
    "step": overhead.training_step,
    "compare": overhead.slower_steps,
    "paths": overhead.path_cost,
    "supervisor": overhead.supervisor_cost,
    "judge": judging.many_ranks,
    "dumps": dumps.many_dumps,
    "logs": logs.large_logs,
    "attach": attaching.attach_time,
    "culprits": naming.culprit_lines,
    "hunt": launching.hunt_rate,
    "long": overhead.long_job,
}

if __name__ == "__main__":
    names = sys.argv[1:] or list(BENCHMARKS)
    if unknown := [name for name in names if name not in BENCHMARKS]:
        sys.exit(f"error: no benchmark is called {unknown[0]!r}; choose from {', '.join(BENCHMARKS)}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            # No build runs beside a measurement, and none that the developer has is used.
            os.environ.update(HANGPROOF_CACHE=os.path.join(folder, "cache"), HANGPROOF_BUILD_AFTER="inf")
            BENCHMARKS[name](Path(folder))
