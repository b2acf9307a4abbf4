name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  script:
    name: ci/${{ matrix.script }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        script: [test, demo, bench, docs]
    env:
      # PyPI's torch is a CUDA build of several GB, and these runners have no GPU.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: ci/constraints.txt
      # A pull request starts from main's history, and cannot change it.
      - name: Keep the benchmark's history between runs
        if: ${{ matrix.script == 'bench' }}
        uses: actions/cache@v4
        with:
          path: build/bench-history
          key: bench-history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: bench-history-
      - run: ci/${{ matrix.script }}
      - name: Show the benchmark's summary
        if: ${{ !cancelled() && matrix.script == 'bench' }}
        run: |
          for file in build/bench/summary.md build/bench/history.md; do
            if [[ -f $file ]]; then { cat "$file"; echo; } >>"$GITHUB_STEP_SUMMARY"; fi
          done
      - name: Keep the report
        if: ${{ !cancelled() && matrix.script == 'bench' }}
        uses: actions/upload-artifact@v4
        with:
          name: benchmark-report
          path: build/bench
      - name: Keep the site
        if: ${{ matrix.script == 'docs' }}
        uses: actions/upload-artifact@v4
        with:
          name: documentation
          path: build/docs
