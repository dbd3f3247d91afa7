"""Batches as the workers behind `summarize` get them."""

from ticktrace_analysis.live.live_job import LiveJob
from ticktrace_analysis.live.repeats import Repeats
from ticktrace_processors.summarize import Summarize
from ticktrace_schemas import codec
from ticktrace_schemas.stage import Delivery
from ticktrace_schemas.topics import Topic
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
