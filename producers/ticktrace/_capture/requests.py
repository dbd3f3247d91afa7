"""Captures that are asked for from outside the job."""

from __future__ import annotations

import json
import time
from typing import TYPE_CHECKING, Any

from ticktrace._capture.capture import BaseCapture, guarded
from ticktrace._compiler import skip_loaded_code
from ticktrace._events import mark
from ticktrace._shared import automatic_captures, layout, request_file, schedules
from ticktrace._shared.capture_settings import NOT_IN_REQUESTS, CaptureSettings
from ticktrace._shared.schedules import Action
from ticktrace._shared.text import as_name
from ticktrace._shared.warn import report_fault
from ticktrace._writer import span

if TYPE_CHECKING:
    from ticktrace._capture.recording import ProfilerRecording
    from ticktrace._stream import ProcessStream


class RequestReader:
    """Reads a stream's file of requests, whose format `_shared.request_file` describes."""

    def __init__(self, stream: ProcessStream) -> None:
        self._stream = stream
        self._seen_ids: set[str] = set()  # A shipper that starts again sends them again.

    def read(self) -> None:
        """Start a capture for each new request, and update the expiry of the others."""
        try:
            with open(self._stream.ring.path.removesuffix(".ring") + ".requests", "rb") as file:
                contents = json.load(file)
            if contents["version"] > request_file.FORMAT_VERSION:
                raise ValueError(f"its format {contents['version']} needs a newer ticktrace")
            for request in contents["requests"]:
                self._accept(request["id"], request["expires_ns"], request["settings"])
        except Exception as error:
            report_fault("a capture request cannot be read", error)

    def _accept(self, request_id: str, expires_ns: int, values: dict[str, Any]) -> None:
        for capture in self._stream.captures:
            if isinstance(capture, _RequestedCapture) and capture.request_id == request_id:
                capture.expires_ns = expires_ns  # This is how one is called off.
        if request_id not in self._seen_ids:
            self._seen_ids.add(request_id)
            values = {name: value for name, value in values.items() if name not in NOT_IN_REQUESTS}
            settings = CaptureSettings.read(
                values, schedules.warn_invalid, on_notice=lambda _: None
            )
            is_automatic = request_id.startswith(automatic_captures.ID_PREFIX)
            capture_type = _AutomaticCapture if is_automatic else _RequestedCapture
            capture_type(self._stream, settings, request_id, expires_ns)  # It joins the stream.


class _RequestedCapture(BaseCapture):
    """The capture for one request, which it answers with marks.

    A request without steps is for a loop that has none, and counts tokens from its arrival.
    """

    def __init__(
        self, stream: ProcessStream, settings: CaptureSettings, request_id: str, expires_ns: int
    ) -> None:
        self.request_id = request_id
        self.expires_ns = expires_ns
        self._first_step = min((first for first, _ in settings.steps), default=0)
        self._last_step = max((last for _, last in settings.steps), default=0)
        self._has_begun = False
        self._latest_step = -1  # the latest that has begun since the first requested one
        super().__init__(stream, settings)
        if not settings.steps:
            self.action = Action.RECORD

    @guarded
    def before_step(self, number: int) -> None:
        if time.time_ns() >= self.expires_ns:
            self._end(request_file.EXPIRED)
        elif not self.settings.steps:
            return
        elif number > self._first_step and not self._has_begun:
            self._end(request_file.MISSED, at=number)
        elif number < self._latest_step or number > self._last_step:
            self._end(request_file.DONE)
        elif number >= self._first_step:
            self._has_begun = True
            self._latest_step = number
            self.apply_action(request_file.action_at(self.settings, number), number)

    @guarded
    def after_step(self, number: int, happened: bool) -> None:
        if not self._has_begun:
            return
        if self.recording:
            if happened:
                self.recording.switch_window(None)
            else:
                self.recording.relabel_window(None)
        if happened and number >= self._last_step:
            self._end(request_file.DONE)

    @guarded
    def before_forward(self) -> None:
        if time.time_ns() >= self.expires_ns:
            self._end(request_file.EXPIRED)
        elif self.settings.steps or self.settings.token_range:
            super().before_forward()

    @guarded
    def pause(self) -> None:
        if self.settings.steps:
            self.save()

    @guarded
    def stop(self) -> None:
        self._end(request_file.ENDED)

    def on_saved(self, recording: ProfilerRecording, stream_id: str | None) -> None:
        self._answer(
            request_file.SAVED,
            stream=stream_id,
            start_ns=recording.windows[0].start_ns,
            end_ns=recording.windows[-1].end_ns,
        )
        if not self.settings.steps:
            self._end(request_file.DONE)

    def on_failed(self, error: BaseException) -> None:
        self._answer(request_file.FAILED, cause=as_name(error))

    def _end(self, state: str, **args: object) -> None:
        self.save()
        if self in self.stream.captures:  # Saving may have ended it.
            self.leave_stream()
            self._answer(state, **args)

    def _answer(self, state: str, **args: object) -> None:
        mark(request_file.ANSWER_MARK, "ticktrace", id=self.request_id, state=state, **args)


class _AutomaticCapture(_RequestedCapture):
    """A capture that a finding has set off. It tells diagnosis which steps it slows."""

    is_automatic = True

    def apply_action(self, action: Action, step: int) -> None:
        header = self.stream.ring.header
        step_before = header[layout.STEP]
        header[layout.STEP] = step  # The mark belongs to the step that is about to begin.
        mark(automatic_captures.STEP_MARK, "ticktrace")
        header[layout.STEP] = step_before
        if not self.recording:
            # A profiler's first start can take as long as a hang does.
            with span(automatic_captures.START_SPAN, "ticktrace"):
                self._ensure_recording()
        super().apply_action(action, step)

    def _end(self, state: str, **args: object) -> None:
        if state == request_file.DONE:
            super()._end(state, **args)
        else:  # Nobody waits for its recording, so the job is spared saving that.
            self.leave_stream()
            self._answer(state, **args)


skip_loaded_code()
