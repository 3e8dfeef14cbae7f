name: gpu

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  nccl:
    # A self-hosted runner never gets a fork's code.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: make install
      - run: .venv/bin/hangproof doctor
      - name: Cases on one and two GPUs
        run: .venv/bin/pytest -m "gpu or multigpu" -k "not 4ranks" --hangproof-require-gpus
      - name: Cases on four GPUs
        if: ${{ !cancelled() && fromJSON(vars.GPU_COUNT || '2') >= 4 }}
        run: .venv/bin/pytest -m multigpu -k 4ranks --hangproof-require-gpus
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: runs
          path: .hangproof/runs
          include-hidden-files: true
          if-no-files-found: ignore
