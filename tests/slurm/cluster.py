"""A two-node SLURM cluster inside a network namespace of its own, so that nothing else can reach it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.faults.job import wait_until
from tests.faults.processes import environment

NODES = ("127.0.0.2", "127.0.0.3")
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
SETTINGS = """
    ClusterName=test SlurmctldHost=localhost(127.0.0.1) SlurmctldPort=17017 SlurmUser=root SlurmdUser=root
    AuthType=auth/none CredType=cred/none AuthInfo=cred_expire=5 MailProg=/bin/true KillWait=15
    StateSaveLocation={0}/state SlurmctldPidFile={0}/ctld.pid SlurmctldLogFile={0}/ctld.log
    SlurmdSpoolDir={0}/%n SlurmdPidFile={0}/%n.pid SlurmdLogFile={0}/%n.log
    ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none ReturnToService=2
    SelectType=select/cons_tres SelectTypeParameters=CR_CPU SlurmdParameters=config_overrides
    SchedulerParameters=sched_interval=1,batch_sched_delay=0 CommunicationParameters=NoCtldInAddrAny
    MessageTimeout=60
"""
# With 127.0.0.1 alone, the daemons cannot resolve any address.
NETWORK = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && echo ready && exec cat"


def why_unavailable():
    for tool in ("slurmctld", "slurmd", "sbatch", "unshare", "nsenter", "ip"):
        if shutil.which(tool, path=PATH) is None:
            return f"{tool} is not installed; .ci/run shows the packages"
    if os.geteuid() != 0:
        return "the SLURM daemons need root"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True, env={"PATH": PATH}).returncode:
        return "network namespaces are not permitted here"
    return None


class Cluster:
    def __init__(self, folder):
        self.folder, self.daemons, self.jobs = folder, [], []
        self.environment = environment(PATH=PATH, SLURM_CONF=str(folder / "slurm.conf"))
        self.holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", NETWORK], env=self.environment, stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )  # fmt: skip
        self.enter = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]

    def start(self):
        assert self.holder.stdout.readline() == b"ready\n"
        lines = [setting.format(self.folder) for setting in SETTINGS.split()]
        for port, node in enumerate(NODES, 17021):
            lines.append(f"NodeName={node} NodeHostname={node} NodeAddr=127.0.0.1 Port={port} CPUs=2")
        (self.folder / "slurm.conf").write_text("\n".join([*lines, "PartitionName=p Nodes=ALL Default=YES State=UP\n"]))
        for name in ("state", *NODES):
            (self.folder / name).mkdir()
        with open(self.folder / "daemons.log", "w") as log:
            for command in (["slurmctld", "-D"], *(["slurmd", "-D", "-N", node] for node in NODES)):
                self.daemons.append(
                    subprocess.Popen(self.enter + command, env=self.environment, stdout=log, stderr=log)
                )
        explain = (self.folder / "daemons.log").read_text
        wait_until(lambda: self.run("sinfo", "-h", "-o", "%D %t", check=False) == "2 idle", 60, explain)

    def run(self, *command, check=True, cwd=None):
        done = subprocess.run(
            [*self.enter, *command], env=self.environment, cwd=cwd, capture_output=True, text=True, timeout=90
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def submit(self, folder, *arguments):
        self.jobs.append(self.run("sbatch", "--parsable", "--output=log", *arguments, cwd=folder))
        return self.jobs[-1]

    def state(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def stop(self):
        try:
            if self.jobs:
                self.run("scancel", "--signal=KILL", "--full", *self.jobs, check=False)
                self.run("scancel", *self.jobs, check=False)
                wait_until(lambda: not self.run("squeue", "-h"), 40)
        finally:
            for daemon in reversed(self.daemons):
                daemon.terminate()
            for daemon in self.daemons:
                try:
                    daemon.wait(10)
                except subprocess.TimeoutExpired:
                    daemon.kill()
            self.holder.communicate()
