"""For `mindspore.Model.train`. Importing this module imports MindSpore."""

from __future__ import annotations

from typing import Any

import mindspore

import ticktrace
from ticktrace import integrations
from ticktrace._stream import process
from ticktrace.integrations._loop import loop

__all__ = ["Callback"]


class Callback(mindspore.train.Callback):  # type: ignore[misc]
    """Traces the job without `ticktrace run`, and numbers its steps on from `initial_epoch`.

    With settings, it also runs `ticktrace.profile(**settings)` for as long as training lasts.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._profile = None
        if settings:
            self._profile = ticktrace.profile(**settings | {"start_profile": False})
        integrations.install()

    def on_train_epoch_begin(self, run_context: Any) -> None:
        state, stream = run_context.original_args(), process.current()
        if stream and not stream.open_steps:
            done = (state.cur_epoch_num - 1) * state.batch_num
            stream.next_step = max(stream.next_step, 0 if state.dataset_sink_mode else done)
        if self._profile:
            self._profile.start()

    def on_train_end(self, run_context: Any) -> None:
        loop.rest(failed=False)
        if self._profile:
            self._profile.stop()
