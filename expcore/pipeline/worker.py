"""Does one job on a machine of a cluster, in the frozen copy of the project that is the working directory."""

import os
import signal
import sys
from functools import partial

if __name__ == "__main__":
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # SLURM warns every process. The one above acts on that.

    from expcore.launch.process import environment_with
    from expcore.pipeline.job import Job
    from expcore.util.processes import when_gone

    os.environ.update(environment_with())
    when_gone(os.getppid(), partial(os.kill, os.getpid(), signal.SIGTERM))
    sys.exit(Job.from_json(sys.argv[1])())
