"""`expcore sweep` searches for params with Optuna, in checkouts of a snapshot of the workspace.

It starts one runner.py in each copy of the workspace. They share the trials' records under a file lock. Each
runs a trial as `expcore repro` would, and keeps the result with `dvc exp save`. Training waits at each
validation until the decision on it is stored, so that one job repeats a search exactly.

A copy has the tracked files and whatever dvc.yaml lists, committed or not. A submodule has its committed
state. Between two starts, `runtime`, `seeds`, other variants and the swept keys of params.yaml may change.
"""
