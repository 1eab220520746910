name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    container: debian:13
    timeout-minutes: 30
    steps:
      # Without git, the checkout is a bare archive.
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git
      - uses: actions/checkout@v7
      - run: ci/test

  # The oldest and the newest Python.
  python:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    strategy:
      fail-fast: false
      matrix:
        version: ["3.11", "3.14"]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.version }}
      - run: sudo apt-get update && sudo apt-get install -y --no-install-recommends qemu-user
      - run: ci/test-python ${{ matrix.version }}

  # The boards' Python 3.12 and NumPy 1.26. Debian 13's Python is too new for that NumPy.
  old-numpy:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - run: sudo apt-get update && sudo apt-get install -y --no-install-recommends qemu-user
      - run: python3 -m venv .venv && .venv/bin/pip install --constraint ci/constraints.txt --editable '.[dev]'
      - run: ci/test-old-numpy
