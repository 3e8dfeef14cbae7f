"""The workflow that docs/ci.md gives to users."""

import re
import shlex
from pathlib import Path

from hangproof.cli import parser
from hangproof.upgrades import choices, outputs

PAGE = (Path(__file__).parents[2] / "docs/ci.md").read_text(encoding="utf-8")


def arguments_of(program):
    return [shlex.split(line) for line in re.findall(rf"- run: (?:\S*/)?{program}\b(.*)", PAGE)]


def test_without_gpus_the_gloo_job_passes_and_the_gpu_job_fails(warm_pytester, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    warm_pytester.makepyfile("""
        import pytest
        def test_plain(): ...
        @pytest.mark.ranks(2, backend="nccl")
        def test_on_gpus(): ...
    """)
    on_gloo, on_gpus = arguments_of("pytest")
    warm_pytester.runpytest(*on_gloo).assert_outcomes(passed=1, skipped=1)
    warm_pytester.runpytest(*on_gpus).assert_outcomes(failed=1, deselected=1)


def test_the_upgrade_check_parses_and_writes_where_the_next_step_reads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (words,), ((summary, *_),) = arguments_of("hangproof"), arguments_of("cat")
    options = parser.parse(words)
    assert choices.combinations(options.wanted)
    assert ((options.out or outputs.default_folder()) / outputs.MARKDOWN).resolve() == tmp_path / summary
