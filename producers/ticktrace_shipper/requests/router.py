"""Takes each source's capture requests to the rings that they are for."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ticktrace_shipper.requests.channel import RequestChannel
from ticktrace_shipper.requests.control import ControlTopicSource
from ticktrace_shipper.ring_file import RingFile
from ticktrace_transport.log import Log
from ticktrace_transport.stats import WorkerStats

if TYPE_CHECKING:  # Few hosts have these sources, so they are loaded at their first use.
    from ticktrace_shipper.requests.config_file import ConfigFileSource
    from ticktrace_shipper.requests.dyno import DynoSource

_POLL_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class RequestSources:
    """Where a shipper takes capture requests from."""

    open_log: Callable[[], Log]  # for the control topic
    config_folder: Path | None  # the folder of a profiler_config.json to watch
    dyno: bool  # whether to ask a dynolog or msmonitor daemon


class CaptureRequestRouter:
    """Listens to the sources while there are rings. No fault in a source stops the shipper."""

    def __init__(self, sources: RequestSources, stats: WorkerStats) -> None:
        self._sources = sources
        self._stats = stats
        self._channels: dict[int, RequestChannel] = {}  # by stream id
        self._control: ControlTopicSource | None = None
        self._config_file: ConfigFileSource | None = None
        self._dyno: DynoSource | None = None
        self._next_poll_at = 0.0

    def is_due(self) -> bool:
        """Returns whether `route` would have anything to do, given the same rings as last time."""
        if self._control and self._control.arrived:
            return True
        has_local_source = bool(self._sources.config_folder or self._sources.dyno)
        return has_local_source and bool(self._channels) and time.monotonic() >= self._next_poll_at

    def route(self, rings: Sequence[RingFile], log_works: bool) -> None:
        """Posts the requests that have come for these rings.

        A control topic that cannot be read is worth a warning only while `log_works` for shipping.
        """
        self._channels = {
            ring.stream_id: self._channels.get(ring.stream_id) or RequestChannel(ring)
            for ring in rings
        }
        try:
            if not rings:
                self.close()
                return
            self._route_from_control_topic(log_works)
            if time.monotonic() >= self._next_poll_at:
                self._next_poll_at = time.monotonic() + _POLL_INTERVAL_SECONDS
                self._poll_local_sources()
        except Exception as error:
            self._stats.warn("requests", f"a capture request is lost: {error!r}")

    def close(self) -> None:
        """Stops listening, until `route` is called with rings again."""
        sources = (self._control, self._dyno)
        self._control = None
        self._dyno = None
        for source in sources:
            if source:
                source.close()

    def _route_from_control_topic(self, log_works: bool) -> None:
        if self._control is None:
            self._control = ControlTopicSource(self._sources.open_log)
        error = self._control.error
        if error and log_works:
            self._stats.warn("control", f"`ticktrace capture` cannot reach this host: {error}")
        while self._control.arrived:
            request, streams = self._control.arrived.popleft()
            for stream in streams & self._channels.keys():
                self._channels[stream].post(request)

    def _poll_local_sources(self) -> None:
        trainers = [channel for channel in self._channels.values() if channel.ring.is_trainer]
        if self._sources.config_folder:
            if self._config_file is None:
                from ticktrace_shipper.requests.config_file import ConfigFileSource

                self._config_file = ConfigFileSource(self._sources.config_folder)
            self._config_file.poll(trainers)
        if self._sources.dyno and trainers:
            for trainer in trainers:
                trainer.observe_pace()
            if self._dyno is None:
                from ticktrace_shipper.requests.dyno import DynoSource

                self._dyno = DynoSource()
            self._dyno.poll(trainers)
