"""Where `srun` or `mpirun` starts a `run` for each task, the first one reports for them all."""

import os

from ticktrace_settings.settings import Settings

# For each launcher, the variables with a task's number and with the count of tasks.
_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def own_number() -> int | None:
    """This task's number, or None unless it is one of several."""
    for number_variable, count_variable in _VARIABLES:
        number = os.environ.get(number_variable, "")
        count = os.environ.get(count_variable, "")
        if number.isdecimal() and count.isdecimal():
            return int(number) if int(count) > 1 else None
    return None


def have_all_stored(settings: Settings, run_id: str) -> bool:
    """Whether the end of every rank that has trained with this run's is known."""
    from ticktrace_query import Traces

    last_attempts = {job.name: job for job in Traces(settings).attempts_of_run(run_id)}
    return all(
        job.state != "running" and len(job.ranks) >= job.world_size
        for job in last_attempts.values()
    )
