name: Extended

on:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  part:
    name: ci/extended ${{ matrix.part }}
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    strategy:
      fail-fast: false
      matrix:
        part: [slow, seeded, model, loops, programs, fuzz, openmpi, tf216, oldest, newest, clients, outside, verdicts, package, soak]
    env:
      # PyPI's torch is a CUDA build of several GB, and these runners have no GPU.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          # The last is the default.
          python-version: |
            3.15
            3.11
          cache: pip
          cache-dependency-path: ci/constraints.txt
      - run: ci/extended ${{ matrix.part }}
