name: gloo

on:
  push:
  pull_request:

permissions:
  contents: read

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  smoke:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13"]
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install ".[lightning]"
      - run: hangproof repros --out runs
      - run: pytest tests/plugin/test_watched_marker.py --basetemp=scratch
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: runs-python-${{ matrix.python }}
          include-hidden-files: true
          path: |
            runs
            scratch/**/.hangproof

  all:
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, make test-exhaustive]
    runs-on: ubuntu-latest
    timeout-minutes: 120
    env:
      PYTEST_ADDOPTS: --basetemp=/tmp/tests
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ${{ matrix.command }}
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: runs-${{ strategy.job-index }}
          include-hidden-files: true
          path: |
            /tmp/tests/**/.hangproof
            /tmp/tests/**/run-[0-9]*
