name: book

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: book-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  # Pull requests run strangers' code, so they never reach the GPU runner.
  cpu:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # the tests run earlier releases
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Lint, test and build the book
        run: bash .ci/run

  # The manual's commands for a machine without make.
  platforms:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: windows-latest, bin: .venv/Scripts }
          - { os: macos-latest, bin: .venv/bin }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 75
    defaults:
      run:
        working-directory: my café
    steps:
      - uses: actions/checkout@v5
        with:
          path: my café
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m venv .venv
      - run: ${{ matrix.bin }}/python -m pip install --constraint constraints.txt --editable ".[lab,dev]"
      - run: ${{ matrix.bin }}/python -m pytest --numprocesses 2 --dist loadfile
        env:
          OMP_NUM_THREADS: "1"
      - run: ${{ matrix.bin }}/jupyter-book build book/

  gpu:
    if: github.event_name != 'pull_request'
    # Set the repository variable GPU_RUNNER if your runner has another label.
    runs-on: ${{ vars.GPU_RUNNER || 'gpu' }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Test, with the CUDA checks
        run: make test
      - name: Execute the notebooks with papermill and build the book
        # Naming the device makes a runner without CUDA fail. Phantoms keep patients off the site.
        run: |
          echo 'all: {dataset: phantom, size: quick, device: cuda}' > book/parameters.yml
          make book
      - uses: actions/upload-pages-artifact@v4
        with:
          path: _build/html

  publish:
    if: github.ref == 'refs/heads/main'
    needs: gpu
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v4
