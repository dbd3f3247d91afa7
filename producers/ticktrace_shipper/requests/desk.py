"""Takes each source's requests to the rings that they are for."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ticktrace_shipper.requests.channel import Mailbox
from ticktrace_shipper.requests.config_file import ConfigFile
from ticktrace_shipper.requests.control import Control
from ticktrace_shipper.requests.dyno import Dyno
from ticktrace_shipper.ring_file import RingFile
from ticktrace_transport.log import Log
from ticktrace_transport.stats import Stats

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Sources:
    open_log: Callable[[], Log]
    config_folder: Path | None
    dyno: bool


class Desk:
    """It listens only while there are rings, and no fault in a source stops the shipper."""

    def __init__(self, sources: Sources, stats: Stats) -> None:
        self._sources, self._stats = sources, stats
        self._mailboxes: dict[int, Mailbox] = {}
        self._control: Control | None = None
        self._config: ConfigFile | None = None
        self._dyno: Dyno | None = None
        self._poll_at = 0.0

    def turn(self, rings: Sequence[RingFile], log_works: bool) -> None:
        self._mailboxes = {r.stream: self._mailboxes.get(r.stream) or Mailbox(r) for r in rings}
        try:
            if not rings:
                self.close()
                return
            self._take_control(log_works)
            if time.monotonic() >= self._poll_at:
                self._poll_at = time.monotonic() + _POLL_SECONDS
                self._poll([box for box in self._mailboxes.values() if box.ring.is_trainer])
        except Exception as error:
            self._stats.warn("requests", f"a capture request is lost: {error!r}")

    def close(self) -> None:
        sources, self._control, self._dyno = (self._control, self._dyno), None, None
        for source in sources:
            if source:
                source.close()

    def _take_control(self, log_works: bool) -> None:
        control = self._control = self._control or Control(self._sources.open_log)
        if (error := control.error) and log_works:
            self._stats.warn("control", f"`ticktrace capture` cannot reach this host: {error}")
        while control.arrived:
            request, streams = control.arrived.popleft()
            for stream in streams & self._mailboxes.keys():
                self._mailboxes[stream].post(request)

    def _poll(self, trainers: list[Mailbox]) -> None:
        if folder := self._sources.config_folder:
            self._config = self._config or ConfigFile(folder)
            self._config.poll(trainers)
        if self._sources.dyno and trainers:
            for trainer in trainers:
                trainer.watch()
            self._dyno = self._dyno or Dyno()
            self._dyno.poll(trainers)
