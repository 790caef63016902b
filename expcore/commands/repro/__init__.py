"""`expcore repro`: runs the stale runs on an executor, and has DVC record them in bulk.

1. DVC runs prepare-run, and any stage before it.
2. survey.py asks DVC whether each run is current, cached or stale. The cached ones are restored.
3. Each stale run becomes a `Job`, which launch/scheduler.py hands to an executor once its parents have ended.
4. recording.py checks each finished attempt against the current params and files, links it into runs/, has
   DVC hash it, and checks again. Only then does DVC store it, with one write of dvc.lock for all.
5. DVC runs what is left: summarize, the user's own stages, and any run that could not be recorded in bulk.

A cluster's executor sends the same jobs to a frozen copy of the project, and learns their outcomes from
files. Under SLURM it stores each array's name before it calls sbatch, so the next command finds the jobs
after any kill.
"""
