"""What a `profile()` and a request share: following the job's steps, and failing quietly."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from ticktrace._capture.recording import ProfilerRecording
from ticktrace._shared import layout
from ticktrace._shared.schedules import Action
from ticktrace._shared.warn import report_fault
from ticktrace._stream import process
from ticktrace._writer import span

if TYPE_CHECKING:
    from ticktrace._shared.capture_settings import CaptureSettings
    from ticktrace._stream import ProcessStream

_F = TypeVar("_F", bound=Callable[..., None])


def guarded(method: _F) -> _F:
    """Decorate a capture's method so that a fault in it ends the capture and spares the job.

    The method does nothing if the capture has ended, or belongs to the parent of a fork.
    """

    @functools.wraps(method)
    def wrapper(self: BaseCapture, *args: Any, **kwargs: Any) -> None:
        if self.stream is process.stream and self in self.stream.captures:
            try:
                method(self, *args, **kwargs)
            except BaseException as error:
                self.leave_stream()
                self.on_failed(error)
                if not isinstance(error, Exception):
                    raise
                if not self.is_automatic:  # The job's user has not asked for it.
                    report_fault("a capture has failed", error)

    return wrapper  # type: ignore[return-value]


class BaseCapture(ABC):
    """Starts and saves recordings as the job's steps go by.

    It joins its stream as it is made. The thread that trains then calls the methods that
    `_protocols.StepFollower` describes.
    """

    is_automatic = False  # It gives way to any other.

    def __init__(self, stream: ProcessStream, settings: CaptureSettings) -> None:
        self.stream = stream
        self.settings = settings
        self.action = Action.NONE  # for the step in progress
        self.recording: ProfilerRecording | None = None
        self._token_count = 0  # forward passes so far in this step
        stream.captures += (self,)

    @abstractmethod
    def before_step(self, number: int) -> None: ...

    @abstractmethod
    def after_step(self, number: int, happened: bool) -> None: ...

    @abstractmethod
    def pause(self) -> None: ...

    @abstractmethod
    def on_saved(self, recording: ProfilerRecording, stream_id: str | None) -> None:
        """Use a finished recording. `stream_id` is None if it left nothing to ship."""

    @abstractmethod
    def on_failed(self, error: BaseException) -> None:
        """Note the fault that has ended this capture."""

    @guarded
    def before_forward(self) -> None:
        if self.settings.token_range:
            first_token, _ = self.settings.token_range
            if self._token_count == first_token and self.action >= Action.RECORD:
                self._ensure_recording().switch_window(self.stream.ring.header[layout.STEP])
            self._token_count += 1

    @guarded
    def after_phase(self) -> None:
        if self.settings.token_range:
            _, last_token = self.settings.token_range
            if self._token_count > last_token:
                self.save()

    @guarded
    def give_way(self) -> None:
        if self.recording:
            self.recording.close(is_followed=True)
            if self.is_automatic:
                raise RuntimeError("it has given way to another profiler")
            raise RuntimeError("the script has started its own profiler")

    @guarded
    def stop(self) -> None:
        self.save()
        self.leave_stream()

    def apply_action(self, action: Action, step: int) -> None:
        """Save, start or continue the recording, as the action for a beginning step requires."""
        if self.action == Action.RECORD_AND_SAVE or action < self.action:
            self.save(is_followed=action != Action.NONE)
        self.action = action
        if self.settings.token_range:  # `before_forward` starts the recording.
            self.save()
            self._token_count = 0
        elif action != Action.NONE:
            self._ensure_recording().switch_window(step if action >= Action.RECORD else None)

    def save(self, is_followed: bool = False) -> None:
        """Stop the recording, if any, and hand it to the shipper.

        `is_followed` says that another profiler is about to start.
        """
        recording = self.recording
        self.recording = None
        if recording:
            recording.switch_window(None)
            try:
                with span("save capture", "ticktrace"):
                    recording.stop(is_followed)
                    if recording.windows:
                        self.on_saved(recording, recording.write_capture_file())
            finally:
                recording.close()

    def leave_stream(self) -> None:
        """End this capture, and discard a recording that is not saved."""
        self.stream.captures = tuple(other for other in self.stream.captures if other is not self)
        recording = self.recording
        self.recording = None
        if recording:
            recording.close()

    def _ensure_recording(self) -> ProfilerRecording:
        if self.recording is None:
            for other in () if self.is_automatic else self.stream.captures:
                if isinstance(other, BaseCapture) and other.is_automatic:
                    other.give_way()
            self.recording = ProfilerRecording(self.stream, self.settings)
        return self.recording
