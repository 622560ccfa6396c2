"""A real SLURM of one node, with its own key, state and ports on loopback."""

import contextlib
import getpass
import os
import re
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.queue.processes import own_port
from tests.queue.waiting import wait_until
from tests.support import REPO

CPUS = 16
GRACE_SECS = 600  # A job that misses the first SIGTERM fails its test, long before the second.

_CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.sock,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
KillWait=120
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeAddr=127.0.0.1 CPUs={cpus}
PartitionName=low Nodes=localhost Default=YES PriorityTier=1 GraceTime={grace}
PartitionName=no_grace Nodes=localhost PriorityTier=1
PartitionName=high Nodes=localhost PriorityTier=2 PreemptMode=OFF
"""


class Slurm:
    def __init__(self, home):
        self.home, self.daemons = home, []

    def __call__(self, *command, cwd=None):
        """Runs one of SLURM's commands, which can reach this cluster alone."""
        done = subprocess.run(
            [*map(str, command)], env=self._environment(), cwd=cwd, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout.strip()

    def submit(self, folder, *command, options=()):
        """Returns the id of a job whose working folder, and log, is in `folder`."""
        script = REPO / "experiments" / "job.sbatch"
        options = ["--parsable", "--cpus-per-task=1", "--output=job.log", *options]
        return self("sbatch", *options, script, *command, cwd=folder)

    def show(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", job)))

    def wait_for(self, job, state, restarts=0):
        """Returns what SLURM says of the job, once that is this state and count of restarts."""

        def arrived():
            shown = self.show(job)
            now = (shown["JobState"], int(shown["Restarts"]))
            has_ended = now[0] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
            if now != (state, restarts):
                log = Path(shown["WorkDir"], "job.log")
                assert not has_ended, f"{now}\n{log.exists() and log.read_text()}"
                return None
            return shown

        return wait_until(arrived, f"job {job} to be {state} after {restarts} restarts")

    def wait_for_listeners(self, count):
        """Waits until so many jobs have the idle step that hears of a grace time."""

        def listeners():
            steps = self("scontrol", "listpids").splitlines()[1:]
            return {job for _, job, step, *_ in map(str.split, steps) if step == "0"}

        wait_until(lambda: len(listeners()) == count, "the job steps")

    def preempt(self):
        """Returns the id of an urgent job that needs the whole node."""
        options = ["--partition=high", f"--cpus-per-task={CPUS}", "--output=/dev/null"]
        return self("sbatch", "--parsable", *options, "--wrap=true", cwd=self.home)

    def cancel_all(self):
        if jobs := self("squeue", "--noheader", "--format=%A").split():
            subprocess.run(["scancel", *jobs], env=self._environment(), capture_output=True)
            wait_until(lambda: not self("squeue", "--noheader"), "the queue to empty")

    def start(self):
        home = self.home
        ports = (own_port("slurmctld"), own_port("slurmd"))
        config = _CONFIG.format(
            home=home, user=getpass.getuser(), ports=ports, cpus=CPUS, grace=GRACE_SECS
        )
        (home / "slurm.conf").write_text(config)
        # In the tests' own network namespace. SLURM resolves no address at all, even a numeric
        # one, where 127.0.0.1 is the only one.
        self("ip", "address", "replace", "127.0.0.2/8", "dev", "lo")
        self("mungekey", "--create", f"--keyfile={home}/munge.key")
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._start("munged", "--foreground", f"--socket={home}/munge.sock", *files)
        self._wait_until((home / "munge.sock").exists, "munged")
        # They listen on the address of their host's name, so they get a name of their own.
        as_localhost = ("unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh")
        self._start(*as_localhost, "slurmctld", "-D")
        self._start(*as_localhost, "slurmd", "-D")
        self._wait_until(self._is_idle, "the node")

    def stop(self):
        for daemon in reversed(self.daemons):
            helpers = psutil.Process(daemon.pid).children() if daemon.poll() is None else []
            daemon.kill()
            daemon.wait()
            for helper in helpers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    helper.kill()

    def _is_idle(self):
        command = ["sinfo", "--noheader", "--format=%T"]
        done = subprocess.run(command, env=self._environment(), capture_output=True, text=True)
        return done.stdout.strip() == "idle"

    def _start(self, *command):
        with open(self.home / "daemons.log", "a") as log:
            self.daemons.append(
                subprocess.Popen(command, env=self._environment(), stdout=log, stderr=log)
            )

    def _wait_until(self, condition, what):
        def is_ready():
            for daemon in self.daemons:
                assert daemon.poll() is None, (self.home / "daemons.log").read_text()
            return condition()

        wait_until(is_ready, what)

    def _environment(self):
        """Without SLURM's own variables, in case the tests are themselves a job somewhere."""
        theirs = ("SLURM", "SBATCH_", "SRUN_", "SQUEUE_", "SCANCEL_", "SINFO_")
        return {
            **{name: value for name, value in os.environ.items() if not name.startswith(theirs)},
            "PATH": f"{os.environ['PATH']}:/usr/sbin",
            "SLURM_CONF": str(self.home / "slurm.conf"),
        }


@contextlib.contextmanager
def running():
    # A socket's path must be short, and munged wants every folder above it open to all.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        os.chmod(home, 0o755)
        slurm = Slurm(Path(home))
        try:
            slurm.start()
            yield slurm
        finally:
            slurm.stop()
