"""The file in which a job gets its capture requests, and the marks with which it answers.

The shipper writes them to STREAM.requests beside the ring, version 1: a JSON object with `version`
and `requests`, each an `id`, an `expires_ns` and the `settings`. The answers are marks.
"""

from __future__ import annotations

from ticktrace._shared import selectors
from ticktrace._shared.capture_settings import CaptureSettings
from ticktrace._shared.schedules import Action

FORMAT_VERSION = 1
ANSWER = "capture request"  # the name of the marks
SAVED, DONE, MISSED, EXPIRED, ENDED, FAILED = (
    "saved",
    "done",
    "missed",
    "expired",
    "ended",
    "failed",
)


def action_at(settings: CaptureSettings, step: int) -> Action:
    """A request's schedule counts from the first of its steps."""
    if not selectors.selects(settings.steps, step):
        return Action.NONE
    if settings.schedule and settings.steps:
        return Action(settings.schedule(step - min(settings.steps)[0]))
    return Action.RECORD
