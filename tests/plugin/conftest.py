import os

import pytest


@pytest.fixture
def warm_pytester(request, monkeypatch):
    """A pytester whose sessions run in this process, and share its fork servers."""
    home = os.path.expanduser("~")
    pytester = request.getfixturevalue("pytester")
    monkeypatch.setenv("HOME", home)  # pytester gives each test its own, and a server suits only one
    monkeypatch.setenv("COLUMNS", "200")  # pytest 8 cuts its summary to that, even with -vv
    return pytester


@pytest.fixture
def project(warm_pytester):
    """Writes test_job.py, after the usual imports."""

    def write(body):
        imports = "import os, sys, time, warnings, pytest, torch, torch.distributed as dist\n"
        warm_pytester.makepyfile(test_job=imports + body)
        return warm_pytester

    return write
