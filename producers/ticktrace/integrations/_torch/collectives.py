"""Collectives, at the methods of ProcessGroup.

The functions of `torch.distributed` stay as they are, since `torch.compile` and
`batch_isend_irecv` know them by identity.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from ticktrace._stream import process
from ticktrace._writer import backend
from ticktrace.integrations._groups import Group
from ticktrace.integrations._hooks import RAISED, AfterCall, Hook
from ticktrace.integrations._torch import futures, operations, process_groups
from ticktrace.integrations._torch.gradients import GradientReductions
from ticktrace.integrations._torch.operations import Operation

# For each method: the name of its span, and the index of the argument that has this rank's part.
_METHODS = {
    "allreduce": ("all_reduce", 0),
    "allreduce_coalesced": ("all_reduce", 0),
    "allgather": ("all_gather", 1),
    "allgather_coalesced": ("all_gather", 1),
    "_allgather_base": ("all_gather", 1),
    "allgather_into_tensor_coalesced": ("all_gather", 1),
    "all_gather_single": ("all_gather", 1),
    "all_gather_single_coalesced": ("all_gather", 1),
    "reduce_scatter": ("reduce_scatter", 1),
    "_reduce_scatter_base": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced": ("reduce_scatter", 1),
    "reduce_scatter_single": ("reduce_scatter", 1),
    "reduce_scatter_single_coalesced": ("reduce_scatter", 1),
    "alltoall": ("all_to_all", 1),
    "alltoall_base": ("all_to_all", 1),
    "all_to_all_single": ("all_to_all", 1),
    "broadcast": ("broadcast", 0),
    "reduce": ("reduce", 0),
    "gather": ("gather", 1),
    "scatter": ("scatter", 0),
    "barrier": ("barrier", 0),
    "monitored_barrier": ("barrier", 0),
    "send": ("send", 0),
    "recv": ("recv", 0),
    "recv_anysource": ("recv", 0),
}


def hook_methods(hook: Hook, c10d: Any) -> None:
    """Record each collective from its call until it is done, and each wait for one."""
    torch = c10d.torch
    backend.connect_torch(
        torch.Tensor,
        torch._C._len_torch_dispatch_stack,
        torch._C._is_torch_function_mode_enabled,
        torch._C._current_graph_task_id,
        torch.autograd.Variable._execution_engine.queue_callback,
        hook.guard(operations.end_with_future),
        operations.dtype_argument,
    )
    process.expire_collectives = operations.expire
    calls = _Calls(GradientReductions(hook, torch))
    group_type = c10d.ProcessGroup
    for method, (name, tensors_index) in _METHODS.items():
        if hasattr(group_type, method):
            original = vars(group_type)[method]
            begin = partial(calls.begin, method, name, tensors_index)
            hooked = hook.wrap(getattr(group_type, method), begin)
            fast_path = backend.GroupMethod(original, hooked, name, group_type, tensors_index)
            setattr(group_type, method, fast_path)

    hooked_wait = hook.wrap(c10d.Work.wait, operations.begin_wait)
    c10d.Work.wait = backend.WaitMethod(c10d.Work.wait, hooked_wait)
    futures.hook_futures(hook, c10d, calls.take_from_fast_path)
    hook.patch(group_type, "_start_coalescing", calls.begin_batch)
    hook.patch(group_type, "_end_coalescing", calls.end_batch)
    hook.patch(torch.distributed, "_broadcast_coalesced", calls.begin_buffer_broadcast)


class _Calls:
    """Turns the calls of a process group's methods into operations."""

    def __init__(self, reductions: GradientReductions) -> None:
        self._reductions = reductions
        # By the id of a group that is coalescing: the operations that will share one Work.
        self._batches: dict[int, list[Operation]] = {}

    def begin(
        self, method: str, name: str, index: int, process_group: Any, /, *args: Any, **kwargs: Any
    ) -> AfterCall | None:
        """Begin the call of a method, whose argument at `index` has this rank's tensors."""
        known = process_groups.describe(process_group)
        if known is None:
            return None
        known.allow_fast_path(id(process_group))
        group = known.group
        if method == "send":
            group = group.pair(sender=known.rank, receiver=args[1])
        elif method == "recv":
            group = group.pair(sender=args[1], receiver=known.rank)
        elif method == "recv_anysource":
            receiver = group.members[known.rank]
            group = Group(f"{group.name} any>{receiver}", [receiver], world_size=0)
        options = kwargs.get("opts") or (args[-1] if args else None)
        is_async = getattr(options, "asyncOp", method != "monitored_barrier")
        tensors = args[index : index + 1]  # A barrier may have no arguments.
        operation = operations.launch(name, group, known.has_nccl, tensors, is_async)
        return partial(self._end, id(process_group), operation) if operation else None

    def begin_buffer_broadcast(self, group: Any, tensors: Any, *args: Any) -> AfterCall | None:
        """Begin DDP's broadcast of its buffers, which has ended when it returns."""
        known = process_groups.describe(group)
        if known is None:
            return None
        operation = operations.launch(
            "broadcast", known.group, known.has_nccl, tensors, is_async=False, is_mixed=True
        )
        return partial(self._end, id(group), operation) if operation else None

    def begin_batch(self, process_group: Any, *args: Any, **kwargs: Any) -> None:
        """Begin to gather a group's operations, as `batch_isend_irecv` does on NCCL."""
        self._hand_over(self._batches.pop(id(process_group), []), None)  # An exception left it.
        self._batches[id(process_group)] = []

    def end_batch(self, process_group: Any, *args: Any, **kwargs: Any) -> AfterCall:
        """Launch the gathered operations."""
        return partial(self._hand_over, self._batches.pop(id(process_group), []))

    def take_from_fast_path(self, work: Any) -> None:
        """Follow a Work from here on, if C has launched its collective."""
        operation = operations.take_from_fast_path(work)
        if operation:
            self._hand_over([operation], work)

    def _end(self, group_id: int, operation: Operation, work: Any) -> None:
        batch = self._batches.get(group_id)
        if batch is None or work is RAISED:
            self._hand_over([operation], work)
        else:
            operation.end_launch(None)
            batch.append(operation)

    def _hand_over(self, launched: list[Operation], work: Any) -> None:
        """Let the job's wait for a Work end these operations. Without one they have ended."""
        for operation in launched:
            if work is None or work is RAISED:
                operation.end_launch(None)
                operation.end()
                continue
            operation.end_launch(work)
            claim = operations.follow(work, operation)
            if operation.is_async:
                self._reductions.note_launch(claim, work)
