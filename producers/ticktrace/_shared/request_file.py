"""The file in which a job gets its capture requests, and the marks with which it answers.

The shipper writes the requests to STREAM.requests beside the ring, version 1: a JSON object with
`version` and `requests`, each an `id`, an `expires_ns` and the `settings`.
"""

from __future__ import annotations

from ticktrace._shared import selectors
from ticktrace._shared.capture_settings import CaptureSettings
from ticktrace._shared.schedules import Action

FORMAT_VERSION = 1
ANSWER_MARK = "capture request"  # the name of the marks

# The `state` of an answer.
SAVED = "saved"  # One recording is saved, and more may follow.
DONE = "done"
MISSED = "missed"  # The job was past the first step when the request arrived.
EXPIRED = "expired"
ENDED = "ended"  # The job's stream ended first.
FAILED = "failed"


def action_at(settings: CaptureSettings, step: int) -> Action:
    """Return what a request does in this step. Its schedule counts from the first of its steps."""
    if not selectors.selects(settings.steps, step):
        return Action.NONE
    if settings.schedule and settings.steps:
        first_step, _ = min(settings.steps)
        return Action(settings.schedule(step - first_step))
    return Action.RECORD
