"""Captures that are asked for from outside the job."""

from __future__ import annotations

import json
import time
from typing import TYPE_CHECKING, Any

from ticktrace._capture.capture import Capture, guarded
from ticktrace._compiler import skip_loaded_code
from ticktrace._events import mark
from ticktrace._shared import schedules
from ticktrace._shared.capture_settings import NOT_IN_REQUESTS, CaptureSettings
from ticktrace._shared.request_file import (
    ANSWER,
    DONE,
    ENDED,
    EXPIRED,
    FAILED,
    FORMAT_VERSION,
    MISSED,
    SAVED,
    action_at,
)
from ticktrace._shared.schedules import Action
from ticktrace._shared.text import as_name
from ticktrace._shared.warn import fault

if TYPE_CHECKING:
    from ticktrace._capture.recording import Recording
    from ticktrace._stream import Stream


class Requests:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._known: set[str] = set()  # A shipper that starts again sends them again.

    def read(self) -> None:
        try:
            with open(self._stream.ring.path.removesuffix(".ring") + ".requests", "rb") as file:
                found = json.load(file)
            if found["version"] > FORMAT_VERSION:
                raise ValueError(f"its format {found['version']} needs a newer ticktrace")
            for request in found["requests"]:
                self._take(request["id"], request["expires_ns"], request["settings"])
        except Exception as error:
            fault("a capture request cannot be read", error)

    def _take(self, name: str, expires_ns: int, given: dict[str, Any]) -> None:
        for capture in self._stream.captures:
            if isinstance(capture, _Requested) and capture.name == name:
                capture.expires_ns = expires_ns  # This is how one is called off.
        if name not in self._known:
            self._known.add(name)
            given = {key: value for key, value in given.items() if key not in NOT_IN_REQUESTS}
            settings = CaptureSettings.read(given, schedules.warn, lambda change: None)
            _Requested(self._stream, settings, name, expires_ns)


class _Requested(Capture):
    """Without steps it is for a loop that has none, and counts tokens from its arrival."""

    def __init__(
        self, stream: Stream, settings: CaptureSettings, name: str, expires_ns: int
    ) -> None:
        super().__init__(stream, settings)
        self.name, self.expires_ns = name, expires_ns
        self._has_begun = False
        self._last_step = -1  # that it has seen begin, once it has begun itself
        if not settings.steps:
            self.action = Action.RECORD

    @guarded
    def before_step(self, number: int) -> None:
        steps = self.settings.steps
        if time.time_ns() >= self.expires_ns:
            self._end(EXPIRED)
        elif steps and number > min(steps)[0] and not self._has_begun:
            self._end(MISSED, at=number)
        elif steps and not self._last_step <= number <= max(last for _, last in steps):
            self._end(DONE)
        elif steps and number >= min(steps)[0]:
            self._has_begun = True
            self._last_step = number
            self.turn(action_at(self.settings, number), number)

    @guarded
    def after_step(self, number: int, happened: bool) -> None:
        if not self._has_begun:
            return
        if self.recording:
            self.recording.keep(None) if happened else self.recording.relabel(None)
        if happened and number >= max(last for _, last in self.settings.steps):
            self._end(DONE)

    @guarded
    def before_forward(self) -> None:
        if time.time_ns() >= self.expires_ns:
            self._end(EXPIRED)
        elif self.settings.steps or self.settings.token_range:
            super().before_forward()

    @guarded
    def pause(self) -> None:
        if self.settings.steps:
            self.save()

    @guarded
    def stop(self) -> None:
        self._end(ENDED)

    def saved(self, recording: Recording, stream: str | None) -> None:
        times = {"start_ns": recording.windows[0][1], "end_ns": recording.windows[-1][2]}
        self._answer(SAVED, stream=stream, **times)
        if not self.settings.steps:
            self._end(DONE)

    def failed(self, error: BaseException) -> None:
        self._answer(FAILED, cause=as_name(error))

    def _end(self, state: str, **args: object) -> None:
        self.save()
        if self in self.stream.captures:
            self.leave()
            self._answer(state, **args)

    def _answer(self, state: str, **args: object) -> None:
        mark(ANSWER, "ticktrace", id=self.name, state=state, **args)


skip_loaded_code()
