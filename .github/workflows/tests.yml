name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The NumPy tests, against the installed package.
  portable:
    name: ${{ matrix.machine.platform }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.machine.runner }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
        machine:
          - { runner: ubuntu-latest, platform: linux-x86_64, package: ".[cuda13]" }
          - { runner: ubuntu-24.04-arm, platform: linux-arm64, package: "." }
          - { runner: macos-latest, platform: darwin-arm64, package: "." }
          - { runner: windows-latest, platform: win32-x86_64, package: ".[cuda13]" }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install "${{ matrix.machine.package }}" mpmath pytest scipy
      - run: kernfold doctor
      - run: >-
          python tools/platforms/run_tests.py --platform ${{ matrix.machine.platform }} --at-least 420
          --confcutdir tests/portable tests/portable

  # Everything, with torch and JAX.
  whole:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test lint
