"""`ticktrace.profile`: a capture that the script asks for itself."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ticktrace._capture import files
from ticktrace._capture.capture import BaseCapture, guarded
from ticktrace._shared import layout, schedules, selectors
from ticktrace._shared.capture_settings import CaptureSettings
from ticktrace._shared.schedules import Action
from ticktrace._shared.warn import warn_once
from ticktrace._stream import process

if TYPE_CHECKING:
    from ticktrace._capture.recording import ProfilerRecording
    from ticktrace._stream import ProcessStream


class profile:  # noqa: N801 - it is used as a function, as the frameworks' own are
    """Record operators and kernels, in a `with` block or until `stop()`.

    The settings are those of MindSpore's profiler. An invalid one warns and takes its default.
    `files` lists the paths that were written last.

    Example:
        with ticktrace.profile(steps="10-12", record_shapes=True) as capture:
            train()
        print(capture.files)
    """

    def __init__(self, **settings: Any) -> None:
        self.settings = CaptureSettings.read(
            settings, schedules.warn_invalid, on_notice=lambda notice: warn_once(notice, notice)
        )
        if self.settings.token_range and not process.has_framework_hooks:
            problem = "token_range needs the hooks: `ticktrace run`, or `integrations.install()`"
            schedules.warn_invalid(problem, "every token")
            self.settings.token_range = None
        self.files: list[str] = []
        self._capture: _ScriptCapture | None = None
        if self.settings.start_profile:
            self.start()

    def __enter__(self) -> profile:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        """Start the capture, unless it has started or this rank is not selected."""
        if self._capture:
            return
        stream = process.current()
        if stream and selectors.selects(self.settings.ranks, int(str(stream.identity["rank"]))):
            self._capture = _ScriptCapture(stream, self)
            self._capture.begin()

    def step(self) -> None:
        """Go on to the next step. Until the first call, the capture follows the job's steps."""
        if self._capture:
            self._capture.step_manually()

    def stop(self) -> None:
        """Save what is recorded, and end the capture."""
        capture = self._capture
        self._capture = None
        if capture:
            capture.stop()

    @property
    def step_num(self) -> int:
        """The position in the schedule, from 0."""
        return self._capture.index if self._capture else 0


class _ScriptCapture(BaseCapture):
    """The capture behind a started `profile`. It begins with the open step, or else the next."""

    def __init__(self, stream: ProcessStream, owner: profile) -> None:
        super().__init__(stream, owner.settings)
        self._owner = owner
        self.index = 0  # the position in the schedule
        is_step_over = stream.loop is not None and stream.loop.has_updated
        self._is_in_step = bool(stream.open_steps) and not is_step_over
        self._number = stream.open_steps[-1] if self._is_in_step else stream.next_step
        self._first_number = self._number
        self._is_manual = False  # The script calls `step()`.
        self._awaits_step = False  # A recording has begun for a step that may not happen.
        self._has_stepped = False  # The step at `index` has happened.

    @guarded
    def begin(self) -> None:
        """Apply the schedule's first action."""
        self._apply_schedule(self._number if self._is_in_step else layout.NO_STEP)

    @guarded
    def step_manually(self) -> None:
        """Go on in the schedule. From the first call, the job's steps no longer move it."""
        self.index = self.index + 1 if self._is_manual else 1
        self._is_manual = True
        self._awaits_step = False
        self._number = self._first_number + self.index
        self._apply_schedule(self.stream.ring.header[layout.STEP])

    @guarded
    def before_step(self, number: int) -> None:
        if not self._is_manual and (self._has_stepped or number != self._number):
            if self._has_stepped:
                self.index += 1
            self._number = number
            self._has_stepped = False
            previous_recording = self.recording
            self._apply_schedule(number)
            self._awaits_step = self.recording is not previous_recording
        elif self.recording and self.action >= Action.RECORD:
            self.recording.switch_window(number)
        self._is_in_step = True

    @guarded
    def after_step(self, number: int, happened: bool) -> None:
        if happened and self._is_in_step:
            self._has_stepped = True
            self._awaits_step = False
        if self.recording and self.action >= Action.RECORD:
            if happened:
                self.recording.switch_window(layout.NO_STEP)
            else:
                self.recording.relabel_window(layout.NO_STEP)

    def pause(self) -> None:
        """Go on recording: the script's block includes its evaluation."""

    @guarded
    def stop(self) -> None:
        if not self._awaits_step or self.stream.open_steps:
            self.save()
        self.leave_stream()

    def on_saved(self, recording: ProfilerRecording, stream_id: str | None) -> None:
        self._owner.files = files.write(recording)
        if self.settings.on_trace_ready:
            self.settings.on_trace_ready(self._owner)

    def on_failed(self, error: BaseException) -> None:
        """Do nothing more: the warning tells the script's user."""

    def _apply_schedule(self, step: int) -> None:
        """Apply the action for the present position. Events that are kept belong to `step`."""
        settings = self.settings
        action = Action.RECORD
        if settings.schedule:
            scheduled = settings.schedule(self.index)  # perhaps of a framework's own enumeration
            action = Action(getattr(scheduled, "value", scheduled))
        number = self._number if settings.first_step is None else settings.first_step + self.index
        if not selectors.selects(settings.steps, number):
            action = Action.NONE
        self.apply_action(action, step)
