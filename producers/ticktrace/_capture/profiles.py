"""`ticktrace.profile`: a capture that the script asks for itself."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ticktrace import integrations
from ticktrace._capture import files
from ticktrace._capture.capture import Capture, guarded
from ticktrace._shared import layout, schedules, selectors
from ticktrace._shared.capture_settings import CaptureSettings
from ticktrace._shared.schedules import Action
from ticktrace._shared.warn import warn_once
from ticktrace._stream import process

if TYPE_CHECKING:
    from ticktrace._capture.recording import Recording
    from ticktrace._stream import Stream


class profile:  # noqa: N801 - it is used as a function, as the frameworks' own are
    """Record operators and kernels, in a `with` block or until `stop()`.

    The settings are those of MindSpore's profiler. An invalid one warns and takes its default.
    """

    def __init__(self, **settings: Any) -> None:
        self.settings = CaptureSettings.read(
            settings, schedules.warn, lambda text: warn_once(text, text)
        )
        if self.settings.token_range and not integrations._installed:
            wrong = "token_range needs the hooks: `ticktrace run`, or `integrations.install()`"
            schedules.warn(wrong, "every token")
            self.settings.token_range = None
        self.files: list[str] = []
        self._capture: _Own | None = None
        if self.settings.start_profile:
            self.start()

    def __enter__(self) -> profile:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        """Does nothing if it has started, or on a rank that is not selected."""
        stream = None if self._capture else process.current()
        if stream and selectors.selects(self.settings.ranks, int(str(stream.identity["rank"]))):
            self._capture = _Own(stream, self)
            self._capture.begin()

    def step(self) -> None:
        """Go on to the next step. Until the first call, the capture follows the job's steps."""
        if self._capture:
            self._capture.step_by_hand()

    def stop(self) -> None:
        capture, self._capture = self._capture, None
        if capture:
            capture.stop()

    @property
    def step_num(self) -> int:
        """The place in the schedule, from 0."""
        return self._capture.index if self._capture else 0


class _Own(Capture):
    def __init__(self, stream: Stream, owner: profile) -> None:
        super().__init__(stream, owner.settings)
        self._owner, self.index = owner, 0
        self._is_in_step = bool(stream.open_steps) and not (stream.loop and stream.loop.updated)
        self._number = stream.open_steps[-1] if self._is_in_step else stream.next_step
        self._first_number, self._by_hand = self._number, False
        self._awaits_step = False  # A recording has begun for a step that may not happen.
        self._has_stepped = False

    @guarded
    def begin(self) -> None:
        self._advance(self._number if self._is_in_step else layout.NO_STEP)

    @guarded
    def step_by_hand(self) -> None:
        self.index = self.index + 1 if self._by_hand else 1
        self._by_hand, self._awaits_step = True, False
        self._number = self._first_number + self.index
        self._advance(self.stream.ring.header[layout.STEP])

    @guarded
    def before_step(self, number: int) -> None:
        if not self._by_hand and (self._has_stepped or number != self._number):
            self.index += self._has_stepped
            self._number, self._has_stepped, before = number, False, self.recording
            self._advance(number)
            self._awaits_step = self.recording is not before
        elif self.recording and self.action >= Action.RECORD:
            self.recording.keep(number)
        self._is_in_step = True

    @guarded
    def after_step(self, number: int, happened: bool) -> None:
        if happened and self._is_in_step:
            self._has_stepped, self._awaits_step = True, False
        if self.recording and self.action >= Action.RECORD:
            (self.recording.keep if happened else self.recording.relabel)(layout.NO_STEP)

    def pause(self) -> None:
        pass

    @guarded
    def stop(self) -> None:
        if not self._awaits_step or self.stream.open_steps:
            self.save()
        self.leave()

    def saved(self, recording: Recording, stream: str | None) -> None:
        self._owner.files = files.write(recording)
        if self.settings.on_trace_ready:
            self.settings.on_trace_ready(self._owner)

    def failed(self, error: BaseException) -> None:
        pass

    def _advance(self, step: int) -> None:
        settings, action = self.settings, Action.RECORD
        if settings.schedule:
            found = settings.schedule(self.index)
            action = Action(getattr(found, "value", found))
        number = self._number if settings.first_step is None else settings.first_step + self.index
        self.turn(action if selectors.selects(settings.steps, number) else Action.NONE, step)
