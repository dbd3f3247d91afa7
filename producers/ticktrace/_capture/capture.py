"""What a `profile()` and a request share: following the job's steps, and failing quietly."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from ticktrace._capture.recording import Recording
from ticktrace._shared import layout
from ticktrace._shared.schedules import Action
from ticktrace._shared.warn import fault
from ticktrace._stream import process
from ticktrace._writer import span

if TYPE_CHECKING:
    from ticktrace._shared.capture_settings import CaptureSettings
    from ticktrace._stream import Stream

_F = TypeVar("_F", bound=Callable[..., None])


def guarded(method: _F) -> _F:
    """The first fault ends the capture. One that has ended, or is a parent's, does nothing."""

    @functools.wraps(method)
    def wrapper(self: Capture, *args: Any) -> None:
        if self.stream is process.stream and self in self.stream.captures:
            try:
                method(self, *args)
            except BaseException as error:
                self.leave()
                self.failed(error)
                if not isinstance(error, Exception):
                    raise
                fault("a capture has failed", error)

    return wrapper  # type: ignore[return-value]


class Capture(ABC):
    """The stream calls the `before` and `after` methods, from the thread that trains."""

    def __init__(self, stream: Stream, settings: CaptureSettings) -> None:
        self.stream, self.settings = stream, settings
        self.action = Action.NONE
        self.recording: Recording | None = None
        self._tokens = 0
        stream.captures += (self,)

    @abstractmethod
    def before_step(self, number: int) -> None: ...

    @abstractmethod
    def after_step(self, number: int, happened: bool) -> None: ...

    @abstractmethod
    def pause(self) -> None:
        """The job is evaluating."""

    @abstractmethod
    def saved(self, recording: Recording, stream: str | None) -> None: ...

    @abstractmethod
    def failed(self, error: BaseException) -> None: ...

    @guarded
    def before_forward(self) -> None:
        if tokens := self.settings.token_range:
            if self._tokens == tokens[0] and self.action >= Action.RECORD:
                self._record().keep(self.stream.ring.header[layout.STEP])
            self._tokens += 1

    @guarded
    def after_phase(self) -> None:
        if (tokens := self.settings.token_range) and self._tokens > tokens[1]:
            self.save()

    @guarded
    def give_way(self) -> None:
        if self.recording:
            self.recording.close(is_followed=True)
            raise RuntimeError("the script has started its own profiler")

    @guarded
    def stop(self) -> None:
        self.save()
        self.leave()

    def turn(self, action: Action, step: int) -> None:
        """A step begins, which is to get this action."""
        if self.action == Action.RECORD_AND_SAVE or action < self.action:
            self.save(is_followed=bool(action))
        self.action = action
        if self.settings.token_range:
            self.save()
            self._tokens = 0
        elif action:
            self._record().keep(step if action >= Action.RECORD else None)

    def save(self, is_followed: bool = False) -> None:
        recording, self.recording = self.recording, None
        if recording:
            recording.keep(None)
            try:
                with span("save capture", "ticktrace"):
                    recording.stop(is_followed)
                    if recording.windows:
                        self.saved(recording, recording.hand_over())
            finally:
                recording.close()

    def leave(self) -> None:
        self.stream.captures = tuple(c for c in self.stream.captures if c is not self)
        recording, self.recording = self.recording, None
        if recording:
            recording.close()

    def _record(self) -> Recording:
        self.recording = self.recording or Recording(self.stream, self.settings)
        return self.recording
