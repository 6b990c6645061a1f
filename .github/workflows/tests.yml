name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  UV_TORCH_BACKEND: cpu  # the CUDA libraries would fill the runner's disk

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - name: Download the sample scans
        run: python run.py data
        continue-on-error: true  # the tests that need them are reported as skipped
      - name: Run the linters, the book and the tests
        run: .ci/run  # the runner has Chromium
