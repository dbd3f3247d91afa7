"""`loadgen`'s default load, beside a recording of the job that it stands for."""

import json
from collections import Counter

import pytest

from tests.frameworks.conftest import JOBS

pytestmark = pytest.mark.frameworks

RANKS = 8
STEPS = range(2, 14)  # The first steps also agree on shapes, and the last ones drain the loader.


def events_in_steps(deployment, job):
    """The trainers' events in those steps. A garbage collection comes only now and then."""
    where = f"job = '{job}' AND step BETWEEN {STEPS[0]} AND {STEPS[-1]} AND name != 'gc'"
    return deployment.query(f"SELECT * FROM events WHERE {where}")


def described(event):
    """What an event is, without its numbers."""
    args = json.loads(event["args"])
    what = event["kind"], event["category"], event["name"], event["flags"], event["thread"]
    return *what, tuple(sorted(args)), args.get("mesh_dim"), str(args.get("ranks"))


def counts_by_rank(events):
    return Counter((event["rank"], described(event)) for event in events)


def argument_bytes(events):
    return sum(len(event["args"]) for event in events)


def of_loaders_and_hosts(deployment, job):
    """The kinds of event that processes beside the trainers record."""
    trainers = f"SELECT stream FROM events WHERE job = '{job}' AND name = 'step'"
    where = f"job = '{job}' AND stream NOT IN ({trainers}) AND name != 'gc'"
    return deployment.query(f"SELECT * FROM events WHERE {where}")


def test_the_default_load_is_what_the_hooks_send_for_a_job_of_three_dimensions(pytorch):
    deployment = pytorch.deployment
    pytorch.trace(JOBS / "three_dimensions.py", ranks=RANKS, TICKTRACE_HOST_SECONDS="1")
    deployment.command("loadgen", f"--ranks={RANKS}", "--seconds=16", "--fast")

    real = events_in_steps(deployment, "train")
    simulated = events_in_steps(deployment, "loadgen")
    assert len(real) > 50 * RANKS * len(STEPS)
    assert counts_by_rank(simulated) == counts_by_rank(real)
    # The simulated tensors are larger, so their sizes have more digits.
    assert argument_bytes(simulated) == pytest.approx(argument_bytes(real), rel=0.1)

    real = of_loaders_and_hosts(deployment, "train")
    simulated = of_loaders_and_hosts(deployment, "loadgen")
    # A host may hide its disks.
    hidden = {described(event) for event in simulated if event["name"].startswith("disk_")}
    assert set(map(described, simulated)) == set(map(described, real)) | hidden
    for name in ("fetch", "batch"):
        real_count = sum(event["name"] == name for event in real)
        simulated_count = sum(event["name"] == name for event in simulated)
        assert simulated_count == pytest.approx(real_count, rel=0.1)
