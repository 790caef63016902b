"""The work of the four stages: prepare-run, train-wrapper, evaluate and summarize."""

PRELOAD = "expcore.pipeline.preload"
"""The module for a fork server to import, so that its workers are ready to do a run."""
