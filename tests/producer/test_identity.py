import os
import sys

import pytest

from tests.support.deployment import clean_environment
from ticktrace import _identity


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
    assert _identity.identity()[field] == value


def test_init_overrides_the_environment_until_a_launcher_gives_a_child_its_own_rank(environment):
    environment["TICKTRACE_JOB"] = "outer"
    _identity.give({"job": "two\nlines", "rank": 5, "attempt": None})
    assert _identity.identity().items() >= {"job": "two\nlines", "rank": 5}.items()
    environment["RANK"] = "2"
    assert _identity.identity().items() >= {"job": "two\nlines", "rank": 2}.items()


def test_rank_zero_from_a_launcher_also_overrides_an_inherited_rank(environment):
    _identity.give({"rank": 5})
    environment["RANK"] = "0"
    assert _identity.identity()["rank"] == 0
