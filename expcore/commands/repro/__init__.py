"""`expcore repro`: runs the stale runs on an executor, and has DVC record them in bulk."""
