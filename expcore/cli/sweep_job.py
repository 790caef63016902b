"""Runs one job of `expcore sweep`, in its own copy of the workspace."""

if __name__ == "__main__":  # multiprocessing imports this module again in each worker.
    from expcore.cli.exits import run
    from expcore.pipeline.job import start_workers

    start_workers()  # The server imports torch while this process imports DVC.
    from expcore.commands.sweep.runner import run_trials

    run(run_trials)
