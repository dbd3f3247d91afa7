"""The wait for gradients at the end of a backward pass, which DDP makes in C++, out of sight.

It does so in a callback of autograd's, which it queues after its last launch. So a callback that is
queued at a launch runs just before that wait, and one that this queues in turn runs just after it.
"""

from __future__ import annotations

import weakref
from typing import Any

from ticktrace.integrations._hooks import Hook
from ticktrace.integrations._torch.operations import Claim, Operation

_OUTSIDE_BACKWARD = -1


class GradientReductions:
    """The asynchronous collectives that are launched during a backward pass."""

    def __init__(self, hook: Hook, torch: Any) -> None:
        self._current_pass = torch._C._current_graph_task_id
        self._variable_type = torch.autograd.Variable
        self._before_wait = hook.wrap(lambda: None, self._begin_wait)
        self._after_wait = hook.wrap(lambda: None, self._end_wait)
        self._pass = _OUTSIDE_BACKWARD  # the one that has our callback
        self._launched: list[tuple[Operation, weakref.ref[Any]]] = []  # each with its holder
        self._awaited: list[Operation] = []
        self._has_comm_hook = False
        hook.patch(torch.distributed, "_register_comm_hook", self._note_comm_hook)

    def _note_comm_hook(self, *args: Any, **kwargs: Any) -> None:
        self._has_comm_hook = True

    def note_launch(self, claim: Claim, work: Any) -> None:
        """Take an asynchronous collective, which counts if a backward pass is running."""
        current_pass = self._current_pass()
        if current_pass == _OUTSIDE_BACKWARD:
            return
        if current_pass != self._pass:
            self._pass = current_pass
            self._forget_wait()
            self._variable_type._execution_engine.queue_callback(self._before_wait)
        # DDP waits for a comm hook's future, whether or not the hook keeps that too.
        holder = work if self._has_comm_hook else claim
        self._launched.append((claim.operation, weakref.ref(holder)))

    def _begin_wait(self) -> None:
        # What Python still holds is waited for in plain sight.
        self._awaited = [operation for operation, holder in self._launched if holder() is None]
        self._launched = []
        if self._awaited:
            self._awaited[-1].begin_wait()
            self._variable_type._execution_engine.queue_callback(self._after_wait)

    def _end_wait(self) -> None:
        if self._awaited:
            self._awaited[-1].end()
        self._awaited = []

    def _forget_wait(self) -> None:
        """Take back the wait of a pass that has raised."""
        if self._awaited:
            self._awaited[-1].cancel_wait()
        self._awaited = []
