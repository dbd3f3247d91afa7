"""The blind spot for a source of a rank's resources that could not be read."""

import pytest

from tests.support.resources import HOST_SOURCES, with_resources
from tests.support.timelines import Timeline
from ticktrace_analysis import blind_spots
from ticktrace_analysis.findings import RenderedFinding, Tier
from ticktrace_schemas.resources import Source


def summaries(sources, cause=None):
    """Of a job whose rank 2 has these sources from step 10 on, and a straggler with this cause."""

    def values(step, rank, sampled_ns):
        return {"sources": sources} if rank == 2 and step >= 10 else {}

    job = with_resources(Timeline().train(22), values, every=5).job()
    finding = RenderedFinding("straggler", "warning", "", cause=cause, tier=Tier.LOST_TIME)
    spots = blind_spots.find(job, [finding] if cause else [])
    assert {spot.kind for spot in spots} <= {"missing_evidence"}
    return [spot.summary for spot in spots]


@pytest.mark.parametrize(
    "sources", [HOST_SOURCES, HOST_SOURCES | Source.DEVICE | Source.INFINIBAND]
)
def test_a_source_that_is_read_or_does_not_apply_is_no_blind_spot(sources):
    assert summaries(sources) == summaries(sources, "unknown") == []


def test_a_trace_without_samples_has_no_such_blind_spot():
    assert blind_spots.find(Timeline().train(20).job(), []) == []


@pytest.mark.parametrize(
    ("sources", "name", "way_out"),
    [
        (HOST_SOURCES | Source.UNREAD_DEVICE, "The GPU", "nvidia-ml-py"),
        (HOST_SOURCES | Source.UNREAD_INFINIBAND, "InfiniBand", "/sys/class/infiniband"),
        (HOST_SOURCES - Source.SCHEDULER, "The wait for a CPU", "schedstat"),
        (HOST_SOURCES - Source.PROCESS, "The process", "/proc"),
    ],
)
def test_a_missing_source_is_named_with_its_ranks_and_with_what_would_give_it(
    sources, name, way_out
):
    (summary,) = summaries(sources)
    assert summary.startswith(f"{name} could not be read on rank 2,")
    assert way_out in summary


@pytest.mark.parametrize("source", [Source.PRESSURE, Source.CGROUP_CPU, Source.DISK])
def test_what_ordinary_hosts_lack_is_told_only_beside_a_loss_without_a_cause(source):
    sources = HOST_SOURCES - source
    assert summaries(sources) == summaries(sources, "cpu_contention") == []
    assert len(summaries(sources, "unknown")) == 1
