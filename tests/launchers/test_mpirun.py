"""Jobs under Open MPI's `mpirun`, on the cluster's login host and inside a job of Slurm."""

import re

import pytest

from tests.conftest import program

pytestmark = pytest.mark.slow

MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none"
AROUND = f"ticktrace run -- {MPIRUN} -n 3 python train.py"
INSIDE = f"{MPIRUN} -n 3 ticktrace run -- python train.py"


@pytest.fixture(autouse=True)
def mpirun():
    program("mpirun", "mpi")


@pytest.mark.parametrize("command", [AROUND, INSIDE], ids=["around", "inside"])
def test_the_ranks_are_one_attempt_with_one_report(project, command):
    output = project.shell(f"{command} a --steps 40 --slow 1 2>&1")
    ((job, _, state, ranks),) = project.attempts()
    assert (job, state, ranks) == ("train", "finished", 3)
    assert re.findall(r"straggler: rank \d", output) == ["straggler: rank 1"]


@pytest.mark.parametrize("command", [AROUND, INSIDE], ids=["around", "inside"])
def test_a_rank_that_raises_is_named_and_not_those_that_mpirun_ends(project, command):
    project.shell(f"{command} a --raises 1 --stuck 0", code=1)
    if command == INSIDE:  # mpirun gives each `run` one second, which a busy machine uses up.
        project.shell("ticktrace serve --drain")
    ((_, attempt, state, ranks),) = project.attempts()
    assert (state, ranks) == ("dead", 3)
    assert project.findings(attempt, "train") == [("dead", "exception", [1], ["login"])]


def test_ranks_on_two_nodes_of_a_slurm_job_are_one_attempt(project):
    job = project.submit(f"ticktrace run -- {MPIRUN} python train.py a --steps 20")
    assert project.wait(job) == ("COMPLETED", "0:0")
    assert project.attempts() == [("llama", job, "finished", 4)]
    assert project.steps_stored(job) == dict.fromkeys(range(4), 20)
