# Reruns the pipeline from nothing, and fails if the committed results do not come out again.
name: reproduce

on:
  push:
    branches: [main, master]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: reproduce-${{ github.ref }}
  cancel-in-progress: true

jobs:
  verify:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          submodules: recursive

      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      # A project lists expcore in requirements.txt. expcore's own repository installs itself.
      - name: Install
        run: |
          if [ -f constraints.txt ]; then export PIP_CONSTRAINT=constraints.txt; fi
          if [ -f requirements.txt ]; then
            python -m pip install -r requirements.txt
          else
            python -m pip install -e .
          fi

      # For data in a private DVC remote, give this step the remote's credentials under `env`.
      # Add `--seeds 0` to rerun one seed only.
      - name: Verify
        run: expcore verify --summary "$GITHUB_STEP_SUMMARY"
