"""The list of frameworks is complete, and can be read without torch."""

import pkgutil
import re
import subprocess
import sys

from hangproof import frameworks


def test_each_folder_is_in_the_list():
    folders = {module.name for module in pkgutil.iter_modules(frameworks.__path__) if module.ispkg}
    for part in ("install_recording", "install_fault_points"):
        homes = [getattr(framework, part).__module__ for framework in frameworks.FRAMEWORKS]
        assert sorted(homes) == sorted(f"hangproof.frameworks.{folder}" for folder in folders)


def test_each_pattern_is_a_regular_expression():
    for framework in frameworks.FRAMEWORKS:
        for entries in framework.patterns:
            for entry in entries:
                pattern = entry if isinstance(entry, str) else entry.pattern
                assert not re.search(pattern, "train.py:main"), pattern


def test_patterns_and_fault_kinds_load_neither_torch_nor_the_ranks_code():
    program = "import sys, hangproof.frameworks, hangproof.model.faults; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "hangproof.frameworks.lightning" in modules
    assert not [
        name for name in modules if name.startswith(("torch", "hangproof.rank", "hangproof.model.causes"))
    ]
