"""A real SLURM of two nodes on this machine's loopback, from Debian's slurmctld, slurmd, slurm-client and munge."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.jobs import free_port, wait_until

_CONFIG = """
ClusterName=genexp
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
ReturnToService=2
MailProg=/bin/true
GresTypes=gpu
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
JobCompType=jobcomp/filetxt
JobCompLoc={folder}/completed
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4 Gres=gpu:2
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4 Gres=gpu:2
PartitionName=all Nodes=one,two Default=YES State=UP
"""


@contextmanager
def local_slurm(folder):
    """Yields the environment of its commands. Its GPUs are stand-in files, which SLURM hands out like any."""
    (folder / "slurm.conf").write_text(
        _CONFIG.format(
            host=socket.gethostname().partition(".")[0], folder=folder, ports=[free_port() for _ in range(3)]
        )
    )
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    for name in ("gpu0", "gpu1"):
        (folder / name).touch()
    environment = os.environ | {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
    }
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "log-file": "log", "seed-file": "seed"}
    munge = ["munged", "--foreground", "--force", *(f"--{key}={folder}/munge.{end}" for key, end in files.items())]
    with ExitStack() as stack:

        def start(*command):
            process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.callback(process.wait, 60)
            stack.callback(process.terminate)

        start(*munge)
        wait_until((folder / "munge.socket").exists, 20)
        start("slurmctld", "-D")
        for node in ("one", "two"):
            start("slurmd", "-D", "-N", node)
        wait_until(lambda: ask(environment, "sinfo", "--noheader", "--Node", "--format=%t").split() == ["idle"] * 2, 60)
        stack.callback(wait_until, lambda: not ask(environment, "squeue", "--noheader"), 90)
        stack.callback(ask, environment, "scancel", "--me")
        yield environment


def ask(environment, *command, cwd=None):
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True).stdout.strip()
