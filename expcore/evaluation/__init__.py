"""Scores a task on a split, and loads a finished run."""
