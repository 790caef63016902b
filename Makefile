PYTHON ?= python3
DEVICE ?= cuda
# Paths in rules stay relative, so that the checkout may have spaces in its name.
export PATH := $(CURDIR)/.venv/bin:$(PATH)
PY := .venv/bin/python

.PHONY: run test setup bytecode check test-cpus test-slurm gpu-check bench drill compare-release false-positives

run: setup  ## Reproduce the pipeline
	$(PY) -m dvc repro

test: setup bytecode  ## Run the tests
	$(PY) -m pytest -q -rs -n auto --dist worksteal

setup: .venv/.installed  ## Make .venv

.venv/.installed: pyproject.toml constraints.txt
	test -x $(PY) || $(PYTHON) -m venv .venv
	$(PY) -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# Under PYTHONDONTWRITEBYTECODE, each of the many processes would compile the package again.
bytecode: setup
	$(PY) -m compileall -q expcore

check: setup  ## Run the linter, the type checker and the import rules
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	$(PY) -m mypy
	.venv/bin/lint-imports --no-cache

test-cpus: setup bytecode  ## Test train.portable on emulated Intel and AMD CPUs (needs qemu-user)
	$(PY) -m benchmarks.emulated_cpus

test-slurm: setup bytecode  ## Test on a SLURM cluster of two nodes, on loopback (as root, with SLURM installed)
	$(PY) -m pytest -q -m slurm -n 3

# It uses the torch that you have installed, in .venv or in the active environment, and needs no DVC.
gpu-check:  ## Test the GPU code, and time a step beside a plain loop and Lightning
	$(PYTHON) -m benchmarks.gpu_check $(DEVICE)

bench: setup bytecode .venv-peers/.installed  ## Measure speed beside the peers
	$(PY) -m benchmarks.run $(ARGS)

.venv-peers/.installed: benchmarks/peers.txt constraints.txt
	test -x .venv-peers/bin/python || $(PY) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --constraint constraints.txt --requirement benchmarks/peers.txt
	touch $@

drill: setup  ## Kill runs at random times, and compare their bytes
	$(PY) -m benchmarks.crash_drill $(ARGS)

compare-release: setup  ## Train under the release and under the working tree, and compare their bytes
	$(PY) -m benchmarks.compare_release $(ARGS)

false-positives: setup  ## Simulate how often equal methods are called different
	$(PY) -m benchmarks.false_positives $(ARGS)
