"""Whatever the samples say, and however short the job is, every rule runs to its end."""

import json

from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.resources import with_resources
from tests.support.timelines import Timeline, report_of
from ticktrace_schemas import resources

VALUES = st.sampled_from([0, 1, 10**3, 5 * 10**7, 10**9, 10**13])
SAMPLES = st.dictionaries(st.sampled_from(resources.COLUMNS), VALUES)
DELAYS = st.dictionaries(
    st.sampled_from(["data", "forward", "other", "evaluation"]), st.sampled_from([1, 50, 5000])
)


@given(
    ranks=st.integers(1, 3),
    steps=st.sampled_from([0, 1, 2, 3, 6, 25, 60]),
    every=st.integers(1, 3),
    samples=st.lists(SAMPLES, min_size=1, max_size=4),
    delays=st.lists(DELAYS, min_size=1, max_size=4),
    period=st.sampled_from([1, 20, 100]),
    hidden=st.booleans(),
)
@example(ranks=1, steps=1, every=1, samples=[{}], delays=[{}], period=1, hidden=False)
def test_a_report_is_made(ranks, steps, every, samples, delays, period, hidden):
    def one_of(choices, step, rank):
        return choices[(step // period + rank) % len(choices)]

    timeline = Timeline(ranks).train(steps, lambda *where: one_of(delays, *where), hidden)
    with_resources(timeline, lambda step, rank, _: one_of(samples, step, rank), every)
    report = report_of(timeline.job())
    assert not [spot for spot in report.blind_spots if spot.kind == "diagnosis_error"]
    json.dumps(report.to_dict(), allow_nan=False)
