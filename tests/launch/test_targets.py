import pytest

from hangproof.launch import targets
from hangproof.model.job import Job, Script

TORCH, LIGHTNING = ("torch",), ("torch", "pytorch_lightning")


@pytest.mark.parametrize(
    ("source", "preloaded"),
    [
        ('"""Doc."""\nimport os\nSIZE = 3\nimport torch\nos.environ["MASTER_PORT"] = "1"', TORCH),
        ("from torch import nn\nimport pytorch_lightning as pl", LIGHTNING),
        ("try:\n    import no_such_package\nexcept ImportError:\n    import pytorch_lightning", LIGHTNING),
        ("import torch\nprint()\nimport pytorch_lightning", TORCH),
        ("import plain\nimport torch", TORCH),
        ("from package import model", TORCH),
        ("import os\nos.environ['OMP_NUM_THREADS'] = '4'\nimport torch", ()),
        ("from package import settings\nimport torch", ()),
        ("import some_other_package\nimport torch", ()),
        ("import os, torch\nos.environ['TORCH_COMPILE_DISABLE'] = '1'", ()),
        ("def main():\n    import torch\nmain()", ()),
    ],
)
def test_only_what_a_script_imports_before_doing_anything_is_preloaded(tmp_path, source, preloaded):
    (tmp_path / "package").mkdir()
    files = {
        "job.py": source,
        "plain.py": "def helper():\n    print()\n",
        "package/__init__.py": "",
        "package/model.py": "from .layers import *",
        "package/layers.py": "import torch",
        "package/settings.py": "import os\nos.putenv('A', 'b')",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert targets.modules_to_preload(Job(Script("job.py"), cwd=tmp_path), reused=False) == preloaded


@pytest.mark.parametrize(
    "content",
    [b"\xef\xbb\xbfimport torch\r\nx = 1\r\n", b"# coding: latin-1\nimport torch\nx = '\xe9'\n"],
    ids=["bom and crlf", "latin-1"],
)
def test_scripts_saved_in_other_ways_are_read(tmp_path, content):
    (tmp_path / "job.py").write_bytes(content)
    assert targets.modules_to_preload(Job(Script("job.py"), cwd=tmp_path), reused=False) == TORCH
