"""What `run` does about Slurm where it is not itself a task of `srun`, on every node."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from ticktrace._shared import slurm_step
from ticktrace_cli import console
from ticktrace_cli.run import tasks
from ticktrace_cli.workers.wiring import RollingFormat
from ticktrace_settings.settings import Settings

_MAX_DRAIN_SECONDS = 60
_BETTER = "`srun ticktrace run -- COMMAND`"
# These override the job's own options, which `srun` takes from the environment.
_ONE_TASK_A_NODE = (
    *("--ntasks-per-node=1", "--cpus-per-task=1", "--overlap", "--immediate=5", "--mpi=none"),
    *("--kill-on-bad-exit=0", "--export=ALL", "--input=none", "--quiet", "--job-name=ticktrace"),
)


def warn_if_badly_placed(settings: Settings, command: list[str]) -> None:
    """Says so where Slurm can keep this `run` from storing the trace."""
    if slurm_step.step_id() or tasks.own_number():
        return
    starts_step = os.path.basename(command[0]) == "srun"
    if starts_step and settings.brokers:
        return
    is_in_batch_script = slurm_step.is_in_job() and os.environ.get("ENVIRONMENT") == "BATCH"
    # SIGTERM ends the script's shell at once, and with it Slurm kills what the shell has started.
    if is_in_batch_script and os.environ.get("SLURM_TASK_PID") != str(os.getpid()):
        console.say(
            "warning: if Slurm ends this job, the end of its trace stays on the node. To have"
            f" that stored too, use {_BETTER}"
        )
    elif starts_step and not slurm_step.is_in_job():
        console.say(f"warning: without brokers, the trace stays on the nodes. Use {_BETTER}")


def drain_nodes(settings: Settings, files: RollingFormat, on_wait: Callable[[], None]) -> None:
    """Fetches what the command's steps have left on the job's other nodes, in a step of its own."""
    nodes = os.environ.get("SLURM_JOB_NUM_NODES", "1")
    is_task = slurm_step.step_id() or tasks.own_number() is not None
    if not slurm_step.is_in_job() or is_task or nodes == "1":
        return
    drain = ["ship", "--drain"] if settings.brokers else ["serve", "--drain", f"--files={files}"]
    srun = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", *_ONE_TASK_A_NODE]
    command = [*srun, sys.executable, "-m", "ticktrace_cli", *drain]
    if not _succeeds(command, settings.environment(), on_wait):
        console.say(
            f"events may still be on {os.environ.get('SLURM_JOB_NODELIST', 'the nodes')};"
            f" run `ticktrace {drain[0]} --drain` on each"
        )


def _succeeds(command: list[str], environment: dict[str, str], on_wait: Callable[[], None]) -> bool:
    try:
        step = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    except OSError:  # A container may have Slurm's variables, and not its programs.
        return False
    deadline = time.monotonic() + _MAX_DRAIN_SECONDS
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            return step.wait(1) == 0
        on_wait()
    step.terminate()
    return False
