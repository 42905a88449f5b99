name: tests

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
  tests:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11" }
          - { os: macos-15, python: "3.13" } # Apple Silicon
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: pip install -e ".[dev,reference]"
      - name: Show the device
        run: python -c "import mlx.core as mx; print(mx.default_device(), mx.device_info())"
      - name: Lint and check types
        if: runner.os == 'Linux'
        run: ruff check && ruff format --check && mypy
      - run: pytest -n 2
      - run: python scripts/check_architectures.py --quick
