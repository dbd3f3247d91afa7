"""Batches as the workers behind `summarize` get them."""

from ticktrace_analysis.live.live_job import LiveJob
from ticktrace_analysis.live.repeats import Repeats
from ticktrace_processors.summarize import Summarize
from ticktrace_schemas import codec
from ticktrace_schemas.rows import StreamState
from ticktrace_schemas.stage import Delivery
from ticktrace_schemas.topics import Topic
from ticktrace_sinks.steps import StepSink
from ticktrace_sinks.traces import Rolling, TraceSink
from ticktrace_store.table import to_table


def summaries(stage, *batches):
    """What the stage makes of these batches, after the way through the log."""
    outputs = stage.process([Delivery(0, offset, 0, batch) for offset, batch in enumerate(batches)])
    values = [value for output in outputs for value in codec.encode(Topic.STEPS, output.message)]
    return [codec.decode(Topic.STEPS, value) for value in values]


class SummarizedJob(LiveJob):
    """A live job that takes batches."""

    def __init__(self):
        super().__init__(to_table)
        self._summarize = Summarize(1)
        self._repeats = Repeats()

    def take(self, batch, now):
        for summary in summaries(self._summarize, batch):
            super().take(self._repeats.without(summary), now)


def in_pieces(timeline, events_each, **about):
    """The timeline's batches, in the order of time. The last of each rank reports its end."""
    longest = max(map(len, timeline.events.values()))
    for first in range(0, longest, events_each):
        for rank, events in timeline.events.items():
            piece = events[first : first + events_each]
            if piece and first + events_each < len(events):
                running = {"state": StreamState.RUNNING, "seen_ns": piece[-1]["payload"]}
                yield timeline.batch(rank, piece, first=first, **about | running)
            elif piece:
                yield timeline.batch(rank, piece, first=first, **about)


def store(deployment, batches, summarized=lambda number: True):
    """Stores each batch in a file of its own. `summarize` gets those that the function chooses."""
    files = deployment.settings.open_store()
    trace_sink, step_sink = TraceSink(files, Rolling(None, 0)), StepSink(files, 0)
    summarize = Summarize(1)
    for number, batch in enumerate(batches):
        trace_sink.process([Delivery(0, number, 1, batch)])
        trace_sink.close()
        if summarized(number):
            step_sink.process(
                [Delivery(0, number, 1, each) for each in summaries(summarize, batch)]
            )
            step_sink.close()
