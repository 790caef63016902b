# Checks the committed results: quickly on each push and pull request, and by a full rerun on demand.
name: reproduce

on:
  push:
    branches: [main, master]
  pull_request:
  workflow_dispatch:  # "Run workflow" on the Actions tab starts the full rerun.

permissions:
  contents: read

concurrency:
  group: reproduce-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  verify:
    runs-on: ubuntu-latest
    timeout-minutes: ${{ github.event_name == 'workflow_dispatch' && 360 || 30 }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          submodules: recursive
          fetch-depth: 2  # A pull request is checked out as a merge, whose first parent is the base branch.
          lfs: false  # Set this to true if Git LFS holds your data.

      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"  # `expcore requirements` names the one that made your results.
          cache: pip
          cache-dependency-path: |
            requirements*.txt
            constraints.txt

      # A project lists expcore in requirements.txt. expcore's own repository installs itself.
      - name: Install
        env:
          # pip prefers this index's CPU build of torch, which saves gigabytes.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
        run: |
          if [ -f constraints.txt ]; then export PIP_CONSTRAINT=constraints.txt; fi
          if [ -f requirements.txt ]; then
            python -m pip install -r requirements.txt
          else
            python -m pip install -e .
          fi
          # For a DVC remote, install its extra: s3, gs, azure, ssh or webdav.
          # python -m pip install "dvc[s3]"

      # For a private DVC remote, give these two steps its credentials under `env`.
      - name: Verify quickly
        if: github.event_name != 'workflow_dispatch'
        run: expcore verify --quick --summary "$GITHUB_STEP_SUMMARY"

      - name: Verify by a full rerun
        if: github.event_name == 'workflow_dispatch'
        run: expcore verify --summary "$GITHUB_STEP_SUMMARY"

      - name: Compare with the base branch
        if: ${{ !cancelled() && github.event_name == 'pull_request' }}
        run: |
          git branch --force base-branch HEAD^1
          expcore compare base-branch HEAD --md >> "$GITHUB_STEP_SUMMARY" ||
            echo "There are no current results on both branches to compare." >> "$GITHUB_STEP_SUMMARY"
