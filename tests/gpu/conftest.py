import os
import uuid

import pytest

from support import PRELUDE


@pytest.fixture
def run_queued(run_job):
    """As `run_job`, on the test backend. The script has it as `queued`."""

    def run(body, nproc=2, eager=False, before="", timeout_of_group=600, **options):
        start = (
            f"from hangproof.rank import queued; queued.install({eager}); {before or 'pass'}; import datetime; "
            f"dist.init_process_group('queued', timeout=datetime.timedelta(seconds={timeout_of_group}))"
        )
        verdict = run_job(body, nproc, PRELUDE.replace('dist.init_process_group("gloo")', start), **options)
        assert "nccl" not in (verdict.backend or "")
        assert "NCCL" not in verdict.summary
        return verdict

    return run


# As much of torch as the question "which GPUs are there?" needs.
_TORCH = """
import os, sys, types
uuids = {uuids}
if "CUDA_VISIBLE_DEVICES" in os.environ:
    uuids = [uuids[int(entry)] for entry in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
part = types.SimpleNamespace
__version__, version = "0", part(cuda="0")
cuda = part(
    is_available=lambda: True,
    device_count=lambda: len(uuids),
    get_device_properties=lambda index: part(uuid=uuids[index], name="Pretend", total_memory=2**30),
    nccl=part(version=lambda: (0,)),
)
distributed = sys.modules["torch.distributed"] = part(
    is_available=lambda: True, is_gloo_available=lambda: True, is_nccl_available=lambda: {has_nccl}
)
"""
_SITECUSTOMIZE = """
import os, sys
if "hangproof.rank.inventory" in sys.orig_argv[-1]:
    sys.path.insert(0, os.path.join(os.path.dirname(__file__), "for-the-inventory"))
else:
    from hangproof.rank.patching import when_imported
    def set_device(device):
        os.environ["DEVICE_THAT_WAS_SET"] = str(device)
    when_imported("torch", lambda torch: setattr(torch.cuda, "set_device", set_device))
"""


@pytest.fixture
def pretend_gpus(tmp_path_factory, monkeypatch):
    """GPUs that can be counted and leased, but not used. `nvidia-smi` runs the returned folder's `apps`."""

    def install(count, has_nccl=True):
        folder = tmp_path_factory.mktemp("gpus")
        uuids = [str(uuid.uuid4()) for _ in range(count)]
        (folder / "for-the-inventory").mkdir()
        (folder / "for-the-inventory/torch.py").write_text(_TORCH.format(uuids=uuids, has_nccl=has_nccl))
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        (folder / "apps").touch()
        (folder / "nvidia-smi").write_text(f"#!/bin/sh\ncd {folder} && . ./apps\n")
        (folder / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        return folder, uuids

    return install
