"""A leak is found with its time to the limit. Warm-up and caches are not."""

import math

import pytest

from tests.support.resources import GIB, with_resources
from tests.support.timelines import Timeline
from ticktrace_schemas.rows import StreamState

MB = 10**6
STEPS = 200  # of 100 ms, and `slower` more


def findings(added, ranks=(1,), own="resident_bytes", pool="memory_used_bytes", slower=0, **about):
    """`added` gives the bytes that these ranks hold in a step, beyond what they began with."""

    def values(step, rank, _):
        more = added(step) if rank in ranks else 0
        on_device = {"device_allocated_bytes": 40 * GIB, "device_memory_limit_bytes": 80 * GIB}
        usual = on_device | {"resident_bytes": 2 * GIB, "memory_used_bytes": 16 * GIB}
        return usual | {name: usual[name] + more for name in (own, pool) if name}

    timeline = Timeline().train(STEPS, lambda *_: {"forward": slower})
    return with_resources(timeline, values, every=5).findings(**about)


@pytest.mark.parametrize("onset", [0, 100])
def test_a_leak_has_its_rank_and_its_time_to_the_limit(onset):
    (found,) = findings(lambda step: 10 * MB * max(step - onset, 0))
    assert (found.kind, found.ranks, found.severity) == ("memory_growth", [1], "critical")
    free = 48 * GIB - 10 * MB * (STEPS - onset)
    assert found.evidence["seconds_to_limit"] == pytest.approx(free / (100 * MB), rel=0.1)
    assert "would have reached the limit of 69 GB" in found.summary


@pytest.mark.parametrize("sharing", [1, 4], ids=["a container each", "one container"])
def test_ranks_on_one_host_reach_a_limit_sooner_only_if_they_share_it(sharing):
    def values(step, rank, _):
        leak = 10 * MB * step
        return {"resident_bytes": 2 * GIB + leak, "memory_used_bytes": 16 * GIB + sharing * leak}

    (found,) = with_resources(Timeline().train(STEPS), values, every=5).findings(host="one")
    free = 48 * GIB - sharing * 10 * MB * STEPS
    assert found.evidence["seconds_to_limit"] == pytest.approx(free / (sharing * 100 * MB), rel=0.1)


def test_a_leak_on_the_device_goes_by_the_devices_limit():
    (found,) = findings(lambda step: 50 * MB * step, own="device_allocated_bytes", pool=None)
    free = 40 * GIB - 50 * MB * STEPS
    assert (found.evidence["memory"], ".detach()" in found.advice) == ("device", True)
    assert found.evidence["seconds_to_limit"] == pytest.approx(free / (500 * MB), rel=0.1)


def test_a_leak_that_is_freed_as_the_script_returns_is_still_found():
    (found,) = findings(lambda step: 10 * MB * step * (step < STEPS - 1))
    free = 48 * GIB - 10 * MB * STEPS
    assert found.evidence["seconds_to_limit"] == pytest.approx(free / (100 * MB), rel=0.02)


def test_peaks_do_not_hide_a_leak_or_make_one():
    def peaks(step):
        return GIB * (step % 15 == 4)

    assert findings(peaks) == []
    assert [each.ranks for each in findings(lambda step: peaks(step) + 10 * MB * step)] == [[1]]


@pytest.mark.parametrize(
    "added",
    [
        lambda step: 100 * MB * min(step, 20),
        lambda step: 10 * MB * min(step, 150),
        lambda step: 2 * GIB * (1 - math.exp(-step / 60)),
        lambda step: GIB * (step > 120),
        lambda step: 10_000 * step,
    ],
    ids=[
        "warm-up",
        "a cache that is full",
        "a cache that fills ever more slowly",
        "a leap",
        "a trickle",
    ],
)
def test_memory_that_levels_off_is_no_growth(added):
    assert findings(added) == []


def test_the_pages_of_a_mapped_file_are_no_growth():
    assert findings(lambda step: 10 * MB * step, pool=None) == []


@pytest.mark.parametrize(
    ("slower", "mb_a_step", "count"),
    [(0, 2, 0), (0, 100, 1), (5000, 2, 1)],
    ids=["it may be a cache", "the limit is near", "it has lasted"],
)
def test_a_running_job_is_given_time_to_fill_its_caches(slower, mb_a_step, count):
    running = {"state": StreamState.RUNNING, "slower": slower}
    assert len(findings(lambda step: mb_a_step * MB * step, **running)) == count
