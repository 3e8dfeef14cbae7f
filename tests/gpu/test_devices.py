"""Counting and leasing GPUs, and the marks and skips of the tests that need them. The GPUs are pretended."""

import concurrent.futures
import signal

import pytest
import torch

from hangproof.launch import devices
from hangproof.launch.leases import Lease
from hangproof.model.errors import HangproofError
from hangproof.rank.forkserver import preload

INTERRUPTED = [signal.SIGINT]


def leased(count, env=None):
    lease = Lease()
    assert lease.take(count, env or {}, [])
    return lease


def test_a_shortfall_says_what_is_needed_and_found_and_why(pretend_gpus):
    pretend_gpus(3)
    assert devices.shortfall(3, "nccl") is None
    assert devices.shortfall(4, "nccl") == "NCCL needs a GPU for each rank: 4 needed, 3 found"
    assert devices.shortfall(2, "nccl", {"CUDA_VISIBLE_DEVICES": "2"}).endswith("2 needed, 1 found")
    pretend_gpus(2, has_nccl=False)
    assert devices.shortfall(2, "nccl").endswith("2 found (this torch was built without NCCL)")
    assert devices.shortfall(1, "gloo") is None
    folder, _ = pretend_gpus(2)
    (folder / "for-the-inventory/torch.py").write_text("raise OSError('libcudart.so is missing')")
    assert devices.shortfall(2, "nccl").endswith("OSError: libcudart.so is missing)")
    with pytest.raises(HangproofError, match="1 needed, 0 found"):
        leased(1)


def test_jobs_get_different_gpus_from_among_the_visible_ones(pretend_gpus):
    pretend_gpus(5)
    first = leased(2, {"CUDA_VISIBLE_DEVICES": "3,1,4"})
    second = leased(2)  # it numbers them in another way
    assert [lease.env["CUDA_VISIBLE_DEVICES"] for lease in (first, second)] == ["3,1", "0,2"]
    assert not Lease().take(2, {}, INTERRUPTED)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        third = pool.submit(leased, 2)
        assert not concurrent.futures.wait([third], timeout=0.3).done
        inner = leased(1, first.env)  # a job that a watched test starts does not wait for that test
        assert inner.env["CUDA_VISIBLE_DEVICES"] == "3"
        first.give_back()
        assert third.result().env["CUDA_VISIBLE_DEVICES"] == "1,3"


def test_a_killed_jobs_gpus_are_given_back_only_once_the_driver_has_freed_them(pretend_gpus, watch):
    folder, (uuid,) = pretend_gpus(1)
    (folder / "apps").write_text(f"""
        echo "1, GPU-{uuid}"  # somebody else's, which was there before
        [ -e started ] || exit
        echo >> asked
        [ $(wc -l < asked) -gt 3 ] || echo "4242, GPU-{uuid}"
    """)
    verdict = watch(["sh", "-c", f"touch {folder}/started; exec sleep 999"], backend="nccl", timeout=1)
    assert verdict.outcome == "timeout"
    assert (folder / "asked").read_text() == "\n" * 4
    leased(1).give_back()


@pytest.mark.slow
def test_xdist_workers_never_share_a_gpu(pretend_gpus, pytester):
    pretend_gpus(1)
    pytester.makepyfile("""
        import hangproof, pytest

        @pytest.mark.parametrize("nth", range(4))
        def test_alone(nth, worker_id):
            alone = f"mkdir $HANGPROOF_GPUS && touch {worker_id} && sleep 0.3 && rmdir $HANGPROOF_GPUS"
            hangproof.watch(["sh", "-c", alone], backend="nccl", expect="no-process-group")
    """)
    pytester.runpytest_subprocess("-n", "2").assert_outcomes(passed=4)
    assert (pytester.path / "gw0").exists() and (pytester.path / "gw1").exists()


@pytest.mark.slow
def test_each_rank_gets_its_device_and_pytest_leaves_cuda_alone(pretend_gpus, pytester, monkeypatch):
    pretend_gpus(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    pytester.makeconftest("""
        import os, sys
        def pytest_sessionfinish():
            assert "RANK" in os.environ or "torch" not in sys.modules
    """)
    pytester.makepyfile("""
        import os, pytest

        # These GPUs cannot run NCCL, and a job that uses another backend in its place is no pass.
        @pytest.mark.ranks([2, 3], backend="nccl", init=False, expect="wrong-backend")
        def test_own_gpu(dist_env):
            import torch.distributed as dist
            assert str(dist_env.device) == os.environ["DEVICE_THAT_WAS_SET"] == f"cuda:{dist_env.rank}"
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "3,1"
            dist.init_process_group("gloo")
            dist.barrier()
    """)
    result = pytester.runpytest_subprocess("-m", "multigpu", "-rs")
    result.assert_outcomes(passed=1, skipped=1)
    result.stdout.fnmatch_lines(["SKIPPED*3 needed, 2 found"])
    assert result.ret == 0


NEEDS = """
    import pytest

    @pytest.mark.ranks([1, 2], backend=["gloo", "nccl"], device="cuda")
    def test_given():
        pass

    @pytest.mark.xfail
    @pytest.mark.watched(backend="nccl", gpus=4)
    def test_expected_to_fail():
        pass

    @pytest.mark.multigpu
    def test_not_ours():
        pytest.skip("its own business")
"""


def test_the_marks_are_known_where_no_test_has_them(pytester):
    pytester.makepyfile("def test_plain(): pass")
    pytester.runpytest_inprocess("--strict-markers", "-m", "not gpu and not multigpu").assert_outcomes(
        passed=1
    )


def test_too_few_gpus_skip_a_test_unless_they_are_required(pytester, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pytester.makepyfile(NEEDS)
    result = pytester.runpytest_inprocess("--strict-markers", "-m", "gpu and not multigpu", "-v", "-rs")
    result.assert_outcomes(skipped=3, deselected=3)
    result.stdout.fnmatch_lines(["*[[]gloo-cuda-2ranks[]]*", "*CUDA tensors need a GPU: 1 needed, 0 found"])
    result = pytester.runpytest_inprocess("-m", "multigpu", "--hangproof-require-gpus")
    result.assert_outcomes(failed=2, skipped=1, deselected=3)
    result.stdout.fnmatch_lines(["*2 needed, 0 found, and --hangproof-require-gpus*", "*4 needed, 0 found*"])


@pytest.mark.parametrize(
    ("mark", "complaint"),
    [
        ("ranks(2, device='gpu')", "*unknown device 'gpu'*"),
        ("ranks(2, backend='nccl', device='cpu')", "*NCCL cannot run on the CPU*"),
        ("watched(backend='nccl', gpus=0)", "*gpus must be a whole number, 1 or more, not 0"),
    ],
)
def test_bad_arguments_are_named(pytester, mark, complaint):
    pytester.makepyfile(f"import pytest\n@pytest.mark.{mark}\ndef test_it(): pass")
    pytester.runpytest_inprocess().stdout.fnmatch_lines([complaint])


def test_the_catalogues_nccl_cases_obey_require_gpus(pytestconfig, monkeypatch):
    from hangproof_repros import test_catalogue

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for required, outcome in ((False, pytest.skip.Exception), (True, pytest.fail.Exception)):
        monkeypatch.setattr(pytestconfig.option, "hangproof_require_gpus", required)
        with pytest.raises(outcome, match="2 needed, 0 found"):
            test_catalogue.test_scenario(test_catalogue.SCENARIOS[0], "nccl", 2, False, None, pytestconfig)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("started", [False, True])
def test_a_server_asks_a_child_whether_its_imports_started_cuda(monkeypatch, started):
    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: started)
    assert preload._has_started_cuda() == started
