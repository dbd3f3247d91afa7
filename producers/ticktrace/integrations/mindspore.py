"""A callback for `mindspore.Model.train`. Importing this module imports MindSpore."""

from __future__ import annotations

from typing import Any

import mindspore

from ticktrace import integrations
from ticktrace._stream import process
from ticktrace.integrations._loop import loop

__all__ = ["Callback"]


class Callback(mindspore.train.Callback):  # type: ignore[misc]
    """Traces the job without `ticktrace run`, and numbers its steps on from `initial_epoch`.

    With settings, it also runs `ticktrace.profile(**settings)` for as long as training lasts.

    Example:
        from ticktrace.integrations.mindspore import Callback

        model.train(epochs, dataset, callbacks=[Callback(steps="10-12")])
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._profile = None
        if settings:
            from ticktrace._capture import profile

            settings["start_profile"] = False
            self._profile = profile(**settings)
        integrations.install()

    def on_train_epoch_begin(self, run_context: Any) -> None:
        """Skip the step numbers of the epochs before this one, and start the capture."""
        state = run_context.original_args()
        stream = process.current()
        if stream and not stream.open_steps and not state.dataset_sink_mode:
            earlier_steps = (state.cur_epoch_num - 1) * state.batch_num
            stream.next_step = max(stream.next_step, earlier_steps)
        if self._profile:
            self._profile.start()

    def on_train_end(self, run_context: Any) -> None:
        """End the last step, and save the capture."""
        loop.finish(failed=False)
        if self._profile:
            self._profile.stop()
