"""A real Slurm, on two hosts that have no route out. It needs root."""

import re
import socket
import subprocess
import time

from tests.support.debian import unpack
from tests.support.hosts import ADDRESSES, Hosts
from tests.support.jobs import ENVIRONMENT, wait_for

_CONFIGURATION = """
ClusterName=test
SlurmctldHost={hostname}({addresses[a]})
PluginDir={plugins}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/spool-%n
GresTypes=npu
NodeName=DEFAULT CPUs=2 RealMemory=4000 Gres=npu:8
NodeName=a NodeHostname=a NodeAddr={addresses[a]}
NodeName=b NodeHostname=b NodeAddr={addresses[b]}
PartitionName=main Nodes=a,b Default=YES
"""


class _RootHosts(Hosts):
    """Without a user namespace, in which Slurm could not set a task's groups."""

    def _hold(self, name, wrapper):
        super()._hold(name, [word for word in wrapper if word != "--map-root-user"])

    def wrapper(self, name):
        return [word for word in super().wrapper(name) if word != "--user"]


class Slurm:
    """Use it in a `with` block."""

    def __init__(self, folder):
        self.root, env = unpack("slurmctld", "slurmd", "slurm-client")
        self.folder, self.daemons = folder, []
        [plugins] = self.root.glob("usr/lib/*/slurm-wlm")
        values = {"hostname": socket.gethostname().partition(".")[0], "addresses": ADDRESSES}
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder, plugins=plugins, **values))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 would ask systemd for a scope
        self.env = ENVIRONMENT | {
            "PATH": f"{self.root}/usr/bin:{ENVIRONMENT['PATH']}",
            "LD_LIBRARY_PATH": f"{plugins}:{env['LD_LIBRARY_PATH']}",
            "SLURM_CONF": str(folder / "slurm.conf"),
        }
        self.hosts = _RootHosts()

    def __enter__(self):
        try:
            self._start("a", "slurmctld-wlm")
            for name in ADDRESSES:
                self._start(name, "slurmd-wlm", "-N", name, "-d", self.root / "usr/sbin/slurmstepd-wlm")
            wait_for(self._is_idle, "Slurm's nodes", deadline=120)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.hosts.__exit__()
        for daemon in self.daemons:
            daemon.wait()

    def _start(self, host, program, *words):
        command = [*self.hosts.wrapper(host), self.root / "usr/sbin" / program, "-D", *words]
        with open(self.folder / "log", "a") as log:
            self.daemons.append(subprocess.Popen(command, env=self.env, stdout=log, stderr=log))

    def _is_idle(self):
        assert all(daemon.poll() is None for daemon in self.daemons), (self.folder / "log").read_text()
        return self.run("sinfo", "--noheader", "--format=%T %D").split() == ["idle", "2"]

    def run(self, *words, cwd=None, env=None):
        command = [*self.hosts.wrapper("a"), *words]
        return subprocess.check_output(command, cwd=cwd, env=self.env | (env or {}), text=True)

    def submit(self, script, *flags, cwd, options=(), env=None):
        return SlurmJob(self, self.run("sbatch", "--parsable", *options, script, *flags, cwd=cwd, env=env), cwd)


class SlurmJob:
    def __init__(self, slurm, number, folder):
        self.slurm, self.number = slurm, number.strip()
        self.log = folder / f"slurm-{self.number}.out"

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", self.slurm.run("scontrol", "show", "job", self.number))[1]

    @property
    def text(self):
        return self.log.read_text() if self.log.exists() else ""

    def wait(self):
        """Its last state."""

        def has_ended():
            time.sleep(0.3)
            return self.field("JobState") not in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")

        wait_for(has_ended, f"the end of job {self.number}")
        return self.field("JobState")

    def requeue(self):
        self.slurm.run("scontrol", "requeue", self.number)
        wait_for(lambda: time.sleep(0.3) or self.field("JobState") == "PENDING", "the job to be queued again")
        # Slurm would hold it back for two minutes.
        time.sleep(2)
        self.slurm.run("scontrol", "update", f"JobId={self.number}", "StartTime=now")
