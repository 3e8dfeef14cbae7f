"""What is installed in a process, and in which order."""

import ast
import os
import subprocess
import sys
from pathlib import Path


def test_a_watched_process_that_is_no_rank_imports_little(tmp_path):
    program = "import sys; print(*sys.modules)"
    env = {**os.environ, "HANGPROOF_WATCH": str(tmp_path)}
    modules = subprocess.check_output([sys.executable, "-c", program], env=env, text=True).split()
    assert "hangproof.rank.startup.launchers" in modules
    heavy = ("torch", "hangproof.rank.record", "hangproof.frameworks", "hangproof.model.faults")
    assert not [name for name in modules if name.startswith(heavy)]


def test_each_patch_is_installed_once_and_fault_points_last(run_job):
    body = """
        from hangproof.rank.state import state
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
        print(*(install.__module__.removeprefix("hangproof.") for install in state.installed))
    """
    verdict = run_job(body, faults=["delay:seconds=0.01"])
    installed = (Path(verdict.run_dir) / "rank-0.stdout.log").read_text().split()
    assert installed[-6:] == [
        "rank.paths.loading",
        "rank.faults.collectives",
        "frameworks.lightning",
        "frameworks.huggingface",
        "frameworks.deepspeed",
        "frameworks.pytorch",
    ]


def test_what_a_watched_rank_loads_before_torch_has_the_syntax_of_python_3_8():
    modules = "hangproof.rank.watched, hangproof.rank.startup.reexec, hangproof.rank.threads.responder"
    listing = "print(*(m.__file__ for name, m in sys.modules.items() if name.startswith('hangproof')))"
    files = subprocess.check_output(
        [sys.executable, "-c", f"import sys, {modules}; {listing}"], text=True
    ).split()
    assert any(file.endswith("ownership.py") for file in files)
    for file in files:
        ast.parse(Path(file).read_text(), file, feature_version=(3, 8))
