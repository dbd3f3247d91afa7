"""A real Slurm in namespaces of its own, which `cluster.sh` starts."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

from devtools.broker import TOOLS
from tests.support.deployment import clean_environment, eventually

SLURM = TOOLS / "slurm"
KILL_WAIT_SECONDS = 20  # from SIGTERM to SIGKILL; Slurm's default is 30
_SETTINGS = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
PluginDir={plugins}
PlugStackConfig=/dev/null
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait={kill_wait}
NodeName=node1 Port=6821 CPUs=32
NodeName=node2 Port=6822 CPUs=32
PartitionName=all Nodes=ALL Default=YES
"""


class Cluster:
    """Commands run on its login host, in `home`, which all hosts share. Outside, that is `disk`."""

    def __init__(self, folder):
        self.disk = folder / "disk"
        self.home = folder / "home"
        self.disk.mkdir()
        (plugins,) = SLURM.glob("usr/lib/*/slurm-wlm")
        settings = _SETTINGS.format(folder=folder, plugins=plugins, kill_wait=KILL_WAIT_SECONDS)
        (folder / "slurm.conf").write_text(settings)
        programs = [Path(sys.executable).parent, SLURM / "usr/bin", SLURM / "usr/sbin"]
        libraries = [plugins, plugins.parent, *SLURM.glob("lib/*-linux-*")]
        self.environment = clean_environment() | {
            "PATH": os.pathsep.join([*map(str, programs), os.environ["PATH"]]),
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PYTHON": sys.executable,
            "OPENBLAS_NUM_THREADS": "1",
        }
        namespaces = ["--net", "--pid", "--uts", "--mount-proc", "--fork", "--kill-child"]
        self._process = subprocess.Popen(
            ["unshare", *namespaces, Path(__file__).with_suffix(".sh"), folder],
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self._process.stdout.readline() == "up\n"
        (first,) = psutil.Process(self._process.pid).children()
        self._login = ["nsenter", f"--target={first.pid}", "--net", "--pid", "--uts", "--mount"]
        self._login += ["env", f"--chdir={self.home}"]
        eventually(lambda: self.shell("sinfo --noheader --format='%D %T'") == "2 idle\n")

    def shell(self, script, code=0):
        """Returns the script's standard output."""
        command = [*self._login, "bash", "-ec", script]
        done = subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=200
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    def close(self):
        self._process.communicate("")
