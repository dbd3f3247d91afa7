"""Without brokers, hosts that share a folder see each other's jobs only as of their last files."""

import time

import pytest

from tests.support.summaries import store
from tests.support.timelines import Timeline
from ticktrace_query import Traces
from ticktrace_schemas.rows import StreamState
from ticktrace_transport import one_host


@pytest.mark.parametrize(
    ("is_shared", "seconds", "kinds"),
    [(True, 250, []), (True, 400, ["data_loss"]), (False, 250, ["data_loss"])],
)
def test_a_rank_is_silent_only_once_its_next_file_is_overdue(
    local, monkeypatch, is_shared, seconds, kinds
):
    monkeypatch.setattr(one_host, "is_on_local_disk", lambda path: not is_shared)
    timeline = Timeline().train(5)
    store(local, [timeline.batch(rank, state=StreamState.RUNNING) for rank in range(4)])
    monkeypatch.setattr(time, "time", lambda: seconds)  # since the log took those
    assert [each.kind for each in Traces(local.settings).job("job").findings()] == kinds
