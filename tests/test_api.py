import concurrent.futures
import dataclasses
import inspect
import pickle
import re
from pathlib import Path

import pytest

import hangproof
from support import command, write_job

REFERENCE = Path(__file__).parents[1] / "docs/reference.md"
HANG = "dist.broadcast(x, src=rank)\n"


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_public_api_is_pinned():
    assert hangproof.__all__ == [
        "DistEnv",
        "HangproofError",
        "JobFailed",
        "Site",
        "UsageError",
        "Verdict",
        "hunt",
        "in_rank",
        "run",
        "watch",
    ]
    assert all(getattr(hangproof, name) for name in hangproof.__all__)
    assert not inspect.signature(hangproof.in_rank).parameters
    assert isinstance(hangproof.Verdict.results, property)
    assert " ".join(inspect.signature(hangproof.run).parameters) == (
        "target nproc args backend start timeout stall env cwd out expect check faults compare_ranks"
    )
    assert " ".join(inspect.signature(hangproof.watch).parameters) == (
        "command backend timeout stall env cwd out expect check faults compare_ranks"
    )
    assert " ".join(inspect.signature(hangproof.hunt).parameters) == (
        "target nproc args budget seed kinds backend start timeout stall env cwd out expect check"
    )
    assert " ".join(field.name for field in dataclasses.fields(hangproof.Verdict)) == (
        "outcome cause certain culprit_ranks sites summary world_size backend collectives exit_codes "
        "first_divergence stacks notes report run_dir faults format fix decision blame slow_ranks"
    )


JOB_FLAGS = "--backend --out --stall --timeout"
FLAGS = {
    "run": f"{JOB_FLAGS} -m -n --fault --compare-ranks --html --start",
    "watch": f"{JOB_FLAGS} --fault --compare-ranks --html --on-hang --report-only",
    "attach": "--inject --out",
    "status": "",
    "hunt": f"{JOB_FLAGS} -m -n --budget --fault --html --kind --seed --start",
    "explain": "--out",
    "repros": f"{JOB_FLAGS} -n -v --start --verbose",
    "matrix": f"{JOB_FLAGS} -k -m -n --base --baseline --fault --pins --python --save-baseline --start --with",
    "bisect": f"{JOB_FLAGS} -m -n --base --fault --pins --start --with",
    "doctor": "--compile --timeout",
}


@pytest.mark.parametrize("name", FLAGS)
def test_the_flags_are_pinned_and_in_the_reference(name, tmp_path):
    lines = re.findall(r"^  (-.*?)(?:  |$)", command(name, "--help", cwd=tmp_path).stdout, re.MULTILINE)
    flags = set(re.findall(r"(?<!\S)--?[a-z-]+", " ".join(lines))) - {"-h", "--help"}
    assert flags == set(FLAGS[name].split())
    assert flags <= set(re.findall(r"--?[a-z-]+", REFERENCE.read_text(encoding="utf-8")))


def test_what_pytest_gains_is_pinned(pytester):
    assert sorted(set(re.findall(r"--hangproof-[a-z-]+", pytester.runpytest("--help").stdout.str()))) == [
        "--hangproof-baseline",
        "--hangproof-require-gpus",
        "--hangproof-save-baseline",
        "--hangproof-watch",
    ]
    markers = dict(re.findall(r"@pytest.mark.(\w+)(\(.*?\))?:", pytester.runpytest("--markers").stdout.str()))
    arguments = {
        name: " ".join(re.findall(r"(\w+)=", markers[name])) for name in ("ranks", "watched", "multigpu")
    }
    assert arguments == {
        "ranks": "backend device timeout stall init start expect faults compare_ranks",
        "watched": "backend gpus timeout stall expect faults compare_ranks",
        "multigpu": "",
    }
    assert (
        " ".join(field.name for field in dataclasses.fields(hangproof.DistEnv))
        == "rank world_size backend device"
    )


def test_a_failure_raises_with_the_report(tmp_path):
    with pytest.raises(hangproof.JobFailed, match=r"HANG \(certain\).*root 0 on rank 0") as raised:
        hangproof.run(write_job(tmp_path, HANG))
    assert pickle.loads(pickle.dumps(raised.value)).verdict.cause == "argument-mismatch"


@pytest.mark.parametrize("expect", ["hang", "argument-mismatch"])
def test_an_expected_failure_returns(tmp_path, expect):
    assert hangproof.run(write_job(tmp_path, HANG), expect=expect).outcome == "hang"


def test_only_the_expected_result_passes(tmp_path):
    with pytest.raises(hangproof.JobFailed, match="expected hang, but got pass"):
        hangproof.run(write_job(tmp_path, "dist.barrier()\n"), expect="hang")


def test_a_script_is_found_in_and_runs_in_cwd(tmp_path):
    (tmp_path / "é b").mkdir()
    write_job(tmp_path / "é b", "open(sys.argv[1] + os.environ['HANGPROOF_BACKEND'], 'w')\ndist.barrier()\n")
    hangproof.run("job.py", cwd="é b", args=[7], backend="gloo")
    assert (tmp_path / "é b/7gloo").exists()


def test_jobs_can_run_side_by_side(tmp_path):
    scripts = [write_job(tmp_path, HANG, name="a.py"), write_job(tmp_path, "dist.barrier()\n", name="b.py")]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        verdicts = list(threads.map(lambda script: hangproof.run(script, check=False), scripts))
    assert [verdict.outcome for verdict in verdicts] == ["hang", "pass"]


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (lambda: None, {}, "top level of a file"),
        (3, {}, "path of a script or a function"),
        ("job.py", {"args": "--fixed"}, "args= takes a list"),
        ("job.py", {"nproc": 2.0}, "whole number"),
        ("job.py", {"expect": "hung"}, "did you mean 'hang'"),
        ("job.py", {"cwd": "nowhere"}, "no such working folder"),
        ("job.py", {"env": {"A=B": "c"}}, "cannot be set"),
        ("job.py", {"env": {"HANGPROOF_HASH_SEEDS": "1"}}, "one number below 2"),
        (write_job, {"args": [lambda: None]}, "cannot be sent"),
    ],
)
def test_bad_input_is_refused(tmp_path, target, options, message):
    write_job(tmp_path, "")
    with pytest.raises(hangproof.UsageError, match=message):
        hangproof.run(target, **options)
