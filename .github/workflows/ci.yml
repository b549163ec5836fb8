# The steps of .ci/run, less `make test-full`, which needs datasets that are not in the repository.
name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # torch without CUDA
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip clones it again
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: make install lint export
      - run: test -z "$(git status --porcelain robonb)"
      - run: make test test-install test-trainers
