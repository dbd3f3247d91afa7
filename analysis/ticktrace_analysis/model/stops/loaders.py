"""The workers of a rank's data loader, when one of them has died or is stuck."""

from collections.abc import Iterator
from typing import NamedTuple

from ticktrace._shared import frames
from ticktrace_analysis.model.history import History
from ticktrace_analysis.model.stops import observations
from ticktrace_analysis.model.stops.observations import Ending, StackSample
from ticktrace_schemas.status import StreamStatus


class LoaderWorker(NamedTuple):
    """A worker that is in a `fetch`, or was at its end."""

    pid: int
    fetch_ns: int  # for how long
    stack: list[str]
    ending: Ending
    has_died: bool

    @property
    def call_site(self) -> str:
        """The innermost frame of the user's code, or ""."""
        return frames.call_site(self.stack)


def fetching(
    trainer: StreamStatus, streams: list[StreamStatus], history: History
) -> Iterator[LoaderWorker]:
    """The workers of this trainer that have a `fetch` open."""
    for stream in streams:
        if stream.role != "worker" or (stream.rank, stream.host) != (trainer.rank, trainer.host):
            continue
        spans = history.open_spans(stream)
        fetch = next((span for span in spans if span.name == "fetch"), None)
        if fetch:
            sample = observations.find(StackSample, spans)
            stack = sample.stack if sample.at_ns >= fetch.start_ns else []
            ending = observations.find(Ending, spans)
            fetch_ns = stream.seen_ns - fetch.start_ns
            yield LoaderWorker(stream.pid, fetch_ns, stack, ending, stream.has_died)
