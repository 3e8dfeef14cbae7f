name: newest releases

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  catalogue:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install --upgrade ".[lightning]"
      - run: hangproof matrix --baseline repros/hangproof_repros/releases.json --out matrix
      - run: cat matrix/matrix.md >> "$GITHUB_STEP_SUMMARY"
        if: always() && hashFiles('matrix/matrix.md') != ''
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: runs
          path: matrix

  pytest:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make test-releases ONLY="-k _pytest"

  # The stand-in runs a CUDA build, so only one step may see the index of CPU builds.
  stand-in:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      # The torch in .venv goes unused, and its CUDA build would bring gigabytes of NVIDIA's libraries.
      - run: make install
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      - run: make test-stand-in TORCH=newest
