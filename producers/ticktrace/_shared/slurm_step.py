"""The Slurm step that this process is in.

When a step's tasks have ended, Slurm kills all that they have started, and so the shipper.
"""

from __future__ import annotations

import os

RUN_STEP_VARIABLE = "_TICKTRACE_RUN_STEP"  # `ticktrace run` puts its own `step_id` here.


def is_in_job() -> bool:
    """Whether Slurm has started this process, in a step or from a batch script."""
    return bool(os.environ.get("SLURM_JOB_ID"))


def step_id() -> str:
    """Return the id that `srun` has given the step, or "" outside of one."""
    return os.environ.get("SLURM_STEP_ID", "")


def may_end_with_this_process() -> bool:
    """Whether this is a step or a batch script in which no `run` waits for the shipper."""
    return is_in_job() and os.environ.get(RUN_STEP_VARIABLE) != step_id()
