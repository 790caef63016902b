"""Starts processes: the scheduler loop, the local executor, torchrun, and the set-up for torch."""
