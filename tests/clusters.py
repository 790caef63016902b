"""A SLURM cluster of two nodes and a Dask cluster of two workers, which listen on 127.0.0.1 alone."""

import os
import shutil
import socket
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.harness import Workspace, wait_for

SLURM = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
# A requeued job waits until its old credential has expired.
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=2000
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=1
JobAcctGatherParams=OverMemoryKill
ReturnToService=2
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=1 RealMemory=8000
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1 RealMemory=8000
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
ACCOUNTING = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort={ports[3]}
AccountingStoragePass={home}/munge.socket
AccountingStorageEnforce=limits
"""
DATABASE = """\
AuthInfo=socket={home}/munge.socket
DbdHost={host}
DbdAddr=127.0.0.1
DbdPort={ports[3]}
CommunicationParameters=NoInAddrAny
SlurmUser=root
PidFile={home}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={ports[4]}
StorageUser=root
"""


def free_ports(count):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


@contextmanager
def slurm_cluster(settings="", accounting=False):
    """Yield a workspace whose environment leads SLURM's commands to the new cluster."""
    # These tests run only when asked for, so a skip would pass for a success.
    programs = ["munged", "slurmctld", "slurmd", "sbatch", *["slurmdbd", "mariadbd"] * accounting]
    assert all(map(shutil.which, programs)), f"install {programs}"
    assert os.geteuid() == 0, "slurmd needs root"
    host = socket.gethostname().partition(".")[0]
    assert socket.gethostbyname(host).startswith("127."), f"SLURM listens on {host}, which must be loopback"
    with tempfile.TemporaryDirectory(prefix="slurm") as folder:  # a socket's path must be short
        space = Workspace(home := Path(folder) / "cluster")
        names = {"home": home, "host": host, "ports": free_ports(5)}
        space.write("slurm.conf", (SLURM + ACCOUNTING * accounting + settings).format(**names))
        space.env = {
            key: value for key, value in space.env.items() if not key.startswith(("SLURM", "SBATCH"))
        }
        # Without it, SLURM's commands would look for the machine's own cluster.
        space.env["SLURM_CONF"] = str(home / "slurm.conf")
        space.run("mungekey", "--create", f"--keyfile={home}/munge.key")
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        try:
            space.start("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
            wait_for((home / "munge.socket").exists)
            if accounting:
                _start_accounting(space, names)
            space.start("slurmctld", "-D")
            for node in ("one", "two"):
                space.start("slurmd", "-D", "-N", node)
            wait_for(
                lambda: "2 idle" in space.run("sinfo", "-h", "-p", "usual", "-o", "%D %T", code=None).output,
                60,
            )
            yield space
        finally:
            try:
                empty_queue(space)
            finally:
                space.close()


def empty_queue(space):
    space.run("scancel", "--user=root", code=None)
    wait_for(lambda: not space.run("squeue", "--noheader", code=None).stdout)


def _start_accounting(space, names):
    options = ["--no-defaults", f"--datadir={space.root}/database", "--user=root"]
    space.run("mariadb-install-db", *options, "--auth-root-authentication-method=normal", "--skip-test-db")
    address = [
        "--bind-address=127.0.0.1",
        f"--port={names['ports'][4]}",
        f"--socket={space.root}/database.socket",
    ]
    space.start("mariadbd", *options, *address)
    wait_for((space / "database.socket").exists)
    space.write("slurmdbd.conf", DATABASE.format(**names))
    (space / "slurmdbd.conf").chmod(0o600)
    space.start("slurmdbd", "-D")
    wait_for(lambda: space.run("sacctmgr", "-i", "add", "cluster", "test", code=None).returncode == 0)


@contextmanager
def dask_cluster(folder, variables=None):
    """Yield a workspace with `.address`, its `.workers` by name, and `.add_worker` to start another."""
    space = Workspace(folder / "dask")
    space.root.mkdir()
    space.env |= variables or {}
    port, dashboard = free_ports(2)
    space.address, space.workers = f"tcp://127.0.0.1:{port}", {}
    local = ["--host=127.0.0.1", "--no-dashboard"]

    def add_worker(name, env=None):
        options = [*local, "--dashboard-address=127.0.0.1:0", "--nthreads=1", "--no-nanny", f"--name={name}"]
        worker = space.workers[name] = space.start("dask", "worker", space.address, *options, env=env)
        wait_for(lambda: "Registered to" in worker.log.read_text())

    space.add_worker = add_worker
    try:
        space.start(
            "dask", "scheduler", *local, f"--port={port}", f"--dashboard-address=127.0.0.1:{dashboard}"
        )
        for name in ("one", "two"):
            add_worker(name)
        yield space
    finally:
        space.close()


CHAIN = {
    "pretrain": {"seeds": [0], "optimizer": {"params": {"lr": 0.02}}},
    "tuned": {"train": {"init": {"from": "pretrain"}}},
}
"""Variants that make a study of three runs, of which one waits for another."""


def results(space):
    files = filter(Path.is_file, (space / "results").rglob("*"))
    return {path.relative_to(space.root).as_posix(): path.read_bytes() for path in files}


def release_until(flag, condition, seconds=240):
    """Let each run that waits at the zoo's cue go on, until the condition holds."""
    wait_for(lambda: flag.unlink(missing_ok=True) or condition(), seconds)


def waiting_trainer(flag):
    return psutil.Process(int(wait_for(lambda: flag.exists() and flag.read_text(), 240)))


def page_statuses(space):
    return {name: row["status"] for name, row in space.page_rows().items()}
