"""The part of the log that is not in the store yet."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial

from ticktrace_processors.convert import Convert
from ticktrace_processors.pair import Pair
from ticktrace_schemas import status
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.stage import Stage
from ticktrace_schemas.status import StreamStatus
from ticktrace_schemas.topics import Topic
from ticktrace_settings import log_choice
from ticktrace_settings.settings import Settings
from ticktrace_sinks.traces import TraceSink
from ticktrace_transport import tail
from ticktrace_transport.log import Log

PROCESSORS = (Convert, Pair)  # before `timeline`
_CATCH_UP_SECONDS = 2.0
_Batches = Iterator[tuple[int, Batch]]


class Tail:
    """Reads the log's tail once, and notes whatever keeps events from it."""

    def __init__(self, settings: Settings) -> None:
        self.problems: list[str] = []
        self.warnings: list[str] = []  # each problem, with what it means for the reader
        self._settings = settings

    def batches_of(self, job: str) -> _Batches:
        """A job's batches that the trace sink has not committed, with the Unix ms of arrival."""
        batches = self._read(lambda log: tail.uncommitted_batches(log, TraceSink.name, job))
        return ((time_ms, batch) for time_ms, batch in batches if batch.job == job)

    def heartbeats(self, job: str = "") -> dict[str, StreamStatus]:
        """The last heartbeat there of each stream, of one job or of all."""
        of_all = partial(tail.uncommitted_heartbeats, group=TraceSink.name)
        streams: dict[str, StreamStatus] = {}
        for time_ms, batch in self.batches_of(job) if job else self._read(of_all):
            status.merge_reports(streams, status.reports(batch, logged_ns=time_ms * 10**6))
        return streams

    def _read(self, read: Callable[[Log], _Batches]) -> _Batches:
        try:
            if not self._settings.has_log:
                return
            for settings in log_choice.feeding(self._settings):
                with closing(settings.open_log()) as log:
                    self.check_processors(log)
                    self._check_store(log)
                    yield from read(log)
        except RetryLater as error:
            self._note("showing the store alone, which may be minutes behind", str(error))

    def check_processors(self, log: Log, processors: Iterable[type[Stage]] = PROCESSORS) -> None:
        """Notes the first processor that does not catch up within a moment."""
        is_embedded = not self._settings.brokers
        fix = "run `ticktrace serve --drain`" if is_embedded else "is it running?"
        for processor in processors:
            # Workers on the embedded log come and go, and may leave a tick or a sweep behind.
            if is_embedded and not tail.has_unhandled_events(log, processor.name, processor.topic):
                continue
            lag = tail.lag_after(log, processor.name, processor.topic, _CATCH_UP_SECONDS)
            if lag:
                self._note("events are missing", f"{processor.name} lags by {lag} records; {fix}")
                return

    def _check_store(self, log: Log) -> None:
        settings = self._settings
        if not settings.brokers or settings.open_store().exists("streams"):
            return
        if any(each.offset for each in log.checkpoints(TraceSink.name, Topic.TIMELINE)):
            problem = (
                f"the trace sink has committed, but {settings.store} is empty;"
                " set TICKTRACE_STORE to the sink's store"
            )
            self._note("events may be missing", problem)

    def _note(self, consequence: str, problem: str) -> None:
        self.problems.append(problem)
        self.warnings.append(f"{consequence}: {problem}")
