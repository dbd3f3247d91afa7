import os
import sys

import pytest

from tests.support.deployment import clean_environment
from ticktrace._shared import process_identity


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", clean_environment())
    monkeypatch.setattr(sys, "argv", ["/code/train.py"])
    return os.environ


@pytest.mark.parametrize(
    ("variables", "field", "value"),
    [
        ({}, "rank", 0),
        ({"TICKTRACE_RANK": "1", "RANK": "2"}, "rank", 1),
        ({"RANK": "2", "RANK_ID": "3"}, "rank", 2),
        ({"RANK_ID": "3", "OMPI_COMM_WORLD_RANK": "4"}, "rank", 3),
        ({"OMPI_COMM_WORLD_RANK": "4", "SLURM_PROCID": "5"}, "rank", 4),
        ({"RANK": "-1", "SLURM_PROCID": "5"}, "rank", 5),
        ({"WORLD_SIZE": "8"}, "world_size", 8),
        ({}, "job", "train"),
        ({"SLURM_JOB_NAME": "llama"}, "job", "llama"),
        ({"TICKTRACE_JOB": "mine", "SLURM_JOB_NAME": "llama"}, "job", "mine"),
        ({}, "attempt", ""),
        ({"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": "1"}, "attempt", ""),
        ({"SLURM_JOB_ID": "77", "SLURM_RESTART_COUNT": "2"}, "attempt", "77-r2"),
        ({"TICKTRACE_ATTEMPT": "a", "TORCHELASTIC_RESTART_COUNT": "0"}, "attempt", "a"),
        ({"TICKTRACE_ATTEMPT": "a", "TORCHELASTIC_RESTART_COUNT": "3"}, "attempt", "a.3"),
    ],
)
def test_identity_comes_from_the_first_variable_that_is_set(environment, variables, field, value):
    environment.update(variables)
    assert process_identity.identity()[field] == value


def test_init_overrides_the_environment_until_a_launcher_gives_a_child_its_own_rank(environment):
    environment["TICKTRACE_JOB"] = "outer"
    process_identity.set_overrides({"job": "two\nlines", "rank": 5, "attempt": None})
    assert process_identity.identity().items() >= {"job": "two\nlines", "rank": 5}.items()
    environment["RANK"] = "2"
    assert process_identity.identity().items() >= {"job": "two\nlines", "rank": 2}.items()


def test_rank_zero_from_a_launcher_also_overrides_an_inherited_rank(environment):
    process_identity.set_overrides({"rank": 5})
    environment["RANK"] = "0"
    assert process_identity.identity()["rank"] == 0


@pytest.mark.parametrize(
    ("variables", "field", "value"),
    [
        ({"SLURM_JOB_ID": "77", "SLURM_RESTART_COUNT": "2"}, "launch", "77"),
        ({"TICKTRACE_ATTEMPT": "a", "SLURM_JOB_ID": "77"}, "launch", "a"),
        ({"TICKTRACE_LAUNCH": "uid", "TORCHELASTIC_RUN_ID": "x"}, "launch", "uid"),
        ({"TICKTRACE_ATTEMPT": "id", "_TICKTRACE_RUN": "id"}, "launch", ""),
        ({"TORCHELASTIC_RUN_ID": "x", "TORCHELASTIC_RESTART_COUNT": "1"}, "launch", "x"),
        ({"TORCHELASTIC_RUN_ID": "x", "_TICKTRACE_RUN": "id"}, "launch", ""),
        ({"SLURM_STEP_ID": "3"}, "scheduler_step", "3"),
        ({"MASTER_ADDR": "Node-0", "MASTER_PORT": "1"}, "rendezvous", "node-0:1"),
        ({"MASTER_ADDR": "127.0.1.1", "MASTER_PORT": "1"}, "rendezvous", "localhost:1"),
        ({"MASTER_PORT": "1"}, "rendezvous", ""),
    ],
)
def test_hints_come_from_schedulers_and_launchers(environment, variables, field, value):
    environment.update(variables)
    assert process_identity.grouping_hints()[field] == value


@pytest.mark.parametrize(
    ("variables", "groups", "taken"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2"}, [(5, 8)], (5, 8)),
        ({"RANK": "0", "WORLD_SIZE": "1"}, [(0, 3)], (0, 3)),
        ({}, [(1, 4), (0, 2)], (0, 2)),
        ({"RANK": "3", "WORLD_SIZE": "4"}, [(0, 1)], (3, 4)),
        ({"TICKTRACE_RANK": "7"}, [(1, 2)], (7, 0)),
    ],
)
def test_the_default_groups_rank_wins_over_a_launchers(environment, variables, groups, taken):
    environment.update(variables)
    for group in groups:
        process_identity.adopt_group_rank(*group)
    assert (process_identity.identity()["rank"], process_identity.identity()["world_size"]) == taken


def test_a_rank_that_is_given_to_init_wins_over_the_default_groups():
    process_identity.adopt_group_rank(1, 2)
    process_identity.set_overrides({"rank": 9})
    assert not process_identity.adopt_group_rank(0, 2)
    assert process_identity.identity()["rank"] == 9
