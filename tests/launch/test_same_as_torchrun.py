"""A forked rank must behave as a fresh one, or speed hides bugs."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

import hangproof
from support import command, write_job

PROBE = """
import json, multiprocessing, signal, threading
state = {
    "argv": sys.argv, "path": sys.path, "cwd": os.getcwd(), "name": __name__, "file": __file__,
    "main": sys.modules["__main__"].__file__, "spec": __spec__ and __spec__.name,
    "threads": [torch.get_num_threads(), threading.active_count()],
    "unbuffered": sys.stdout.write_through, "encoding": sys.stdout.encoding, "stdin": sys.stdin.read(),
    "session leader": os.getsid(0) == os.getpid(), "process": multiprocessing.current_process().name,
    "signals": [str(signal.getsignal(n)) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD, signal.SIGPIPE)],
    "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "env": dict(os.environ),
}
json.dump(state, open(f"{os.environ['PROBE']}-{rank}.json", "w"))
dist.barrier()
dist.destroy_process_group()
"""
PER_RUN = ("PROBE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")
# torchrun's own settings, which it leaves in the environment that its workers inherit.
TORCHRUNS_OWN = ("TORCHELASTIC_SIGNALS_TO_HANDLE", "TORCH_ELASTIC_WORKER_IDENTICAL")


def probed(folder, name):
    states = [json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in range(2)]
    for state in states:
        state["env"] = {k: k in PER_RUN or v for k, v in state["env"].items() if k not in TORCHRUNS_OWN}
    return states


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(["sub/job.py"], id="script", marks=pytest.mark.slow),
        pytest.param(["-m", "sub.job"], id="module", marks=pytest.mark.exhaustive),
    ],
)
def test_a_rank_sees_what_it_would_under_torchrun(tmp_path, monkeypatch, target):
    (tmp_path / "sub").mkdir()
    write_job(tmp_path / "sub", PROBE)
    args = [*target, "--out", "é x", "-n", "5"]
    monkeypatch.setenv("PROBE", "torchrun")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run(
        [*torchrun, *target[:-1], "--", *args[len(target) - 1 :]], cwd=tmp_path, check=True, input=b""
    )
    for start in ("fork", "spawn"):
        monkeypatch.setenv("PROBE", start)
        done = command("run", "--start", start, *args, cwd=tmp_path, input="")
        assert done.returncode == 0, done.stderr
        states = probed(tmp_path, start)
        for state in states if start == "spawn" else ():
            del state["env"]["PYTHONHASHSEED"]  # set, so that the run can be replayed
        assert [state["env"].pop("HANGPROOF_WATCH") for state in states] == ["stacks-only"] * 2
        assert states == probed(tmp_path, "torchrun")


def outputs(verdict, stream="stdout"):
    return [(Path(verdict.run_dir) / f"rank-{r}.{stream}.log").read_text() for r in range(verdict.world_size)]


def started_by(verdict):
    return json.loads((Path(verdict.run_dir) / "run.json").read_text())["start"]


@pytest.mark.slow
def test_ranks_order_sets_differently_and_the_seeds_replay(run_job):
    body = "print(hash('metric'))\ndist.barrier()\n"
    first = run_job(body)
    assert len(set(outputs(first))) == 2
    seeds = json.loads((Path(first.run_dir) / "run.json").read_text())["hash_seeds"]
    assert outputs(run_job(body, env={"HANGPROOF_HASH_SEEDS": ",".join(seeds)}, start="spawn")) == outputs(
        first
    )


def test_no_random_state_is_shared_between_ranks_or_runs(run_job):
    body = "import random, numpy\nprint(torch.rand(1, dtype=float).item(), numpy.random.rand(), random.random())\n"
    body += "dist.barrier()\n"
    numbers = [number for _ in range(2) for output in outputs(run_job(body)) for number in output.split()]
    assert len(set(numbers)) == 12


def test_no_state_leaks_into_the_next_job(run_job):
    body = "assert not hasattr(torch, 'leak') and 'LEAK' not in os.environ\n"
    body += "torch.leak = os.environ['LEAK'] = '1'\ndist.barrier()\n"
    assert [run_job(body).outcome for _ in range(2)] == ["pass", "pass"]


@pytest.mark.slow
def test_lightning_knows_its_rank_before_the_trainer_starts(run_job):
    prelude = "import torch.distributed as dist\nimport pytorch_lightning as pl\n"
    verdict = run_job("print(pl.utilities.rank_zero_only.rank)\n", prelude=prelude)
    assert (started_by(verdict), outputs(verdict)) == ("fork", ["0\n", "1\n"])


@pytest.mark.parametrize("setter", ["os.environ['OMP_NUM_THREADS'] = '2'", "import settings"])
@pytest.mark.slow
def test_variables_set_before_importing_torch_take_effect(run_job, tmp_path, setter):
    (tmp_path / "settings.py").write_text("import os\nos.environ['OMP_NUM_THREADS'] = '2'\n")
    verdict = run_job("import torch\nprint(torch.get_num_threads())\n", prelude=f"import os\n{setter}\n")
    assert (started_by(verdict), outputs(verdict)) == ("spawn", ["2\n", "2\n"])


def test_variables_passed_in_env_take_effect(run_job):
    body = "print(torch.get_num_threads(), os.environ.get('OWN'))\ndist.barrier()\n"
    assert outputs(run_job(body, env={"OWN": "a"})) == ["1 a\n"] * 2
    assert outputs(run_job(body, env={"OMP_NUM_THREADS": "2"})) == ["2 None\n"] * 2


def test_a_module_that_shadows_the_standard_library_still_breaks_torch(run_job, tmp_path):
    (tmp_path / "random.py").write_text("raise ImportError('this is not the real one')\n")
    verdict = run_job("")
    assert (verdict.outcome, verdict.summary) == (
        "crash",
        "ranks 0 and 1 raised ImportError: this is not the real one",
    )


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_exit_does_all_that_the_interpreter_would(run_job, tmp_path, start):
    body = """
        import atexit, ctypes, gzip, pathlib, tempfile, threading
        NAME = pathlib.Path("destructor")
        class Notes:
            def __del__(self):
                NAME.write_text("ran")
        def late():
            time.sleep(0.3)
            open("thread", "w").write("ran")
        if rank == 0:
            threading.Thread(target=late).start()
            atexit.register(lambda: print(open("thread").read(), file=open("atexit", "w"), end=""))
            unclosed = open("unclosed", "w")
            unclosed.write("ran")
            archive = gzip.open("archive.gz", "wt")
            archive.write("ran")
            archive.close()
            notes = Notes()
            scratch = tempfile.NamedTemporaryFile(dir=".", prefix="scratch")
            folder = tempfile.TemporaryDirectory(dir=".", prefix="scratch")
            ctypes.CDLL(None).printf(b"from C")
        dist.barrier()
        dist.destroy_process_group()
    """
    verdict = run_job(body, start=start)
    assert verdict.outcome == "pass", verdict.report
    assert {(tmp_path / name).read_text() for name in ("thread", "atexit", "unclosed", "destructor")} == {
        "ran"
    }
    assert gzip.decompress((tmp_path / "archive.gz").read_bytes()) == b"ran"
    assert not list(tmp_path.glob("scratch*"))
    assert outputs(verdict)[0] == "from C"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_processes_work_and_are_not_taken_for_ranks(run_job, method):
    body = f"""
        import torch, torch.distributed as dist
        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return index * index
        if __name__ == "__main__":
            dist.init_process_group("gloo")
            loader = torch.utils.data.DataLoader(Squares(), num_workers=1, multiprocessing_context="{method}")
            total = sum(loader)
            dist.all_reduce(total)
            assert total == 28
    """
    verdict = run_job(body, prelude="")
    assert (verdict.outcome, verdict.collectives) == ("pass", 1), verdict.report


def add_up(numbers, folder):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.tensor(numbers[dist.get_rank()])
    dist.all_reduce(total)
    (folder / f"total-{dist.get_rank()}").write_text(str(total.item()))


def test_a_function_runs_with_its_arguments(tmp_path):
    hangproof.run(add_up, 3, args=[(1, 20, 300), tmp_path], out=tmp_path / "out")
    assert [path.read_text() for path in tmp_path.glob("total-*")] == ["321"] * 3


@pytest.mark.slow
def test_a_function_of_the_main_script_runs(tmp_path):
    body = """
        import dataclasses, hangproof
        @dataclasses.dataclass
        class Options:
            size: int
        def work(options):
            import torch.distributed as dist
            dist.init_process_group("gloo")
            print("size", options.size)
            dist.barrier()
        if __name__ == "__main__":
            print(hangproof.run(work, args=[Options(7)]).outcome)
    """
    done = subprocess.run(
        [sys.executable, write_job(tmp_path, body, "")], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "size 7\nsize 7\npass\n", done.stderr
