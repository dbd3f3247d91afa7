"""Functional collectives, as DTensor and compiled graphs use them, which bypass ProcessGroup.

Each is wrapped where its `torch.ops` object calls into C++, so that object keeps its identity.
A Python kernel in the dispatcher would hold the GIL while it waits, and so deadlock with gloo.
"""

from __future__ import annotations

from functools import partial, update_wrapper
from typing import Any

from ticktrace._shared.interrupts import raise_if_from_handler
from ticktrace._writer import backend
from ticktrace.integrations._hooks import RAISED, AfterCall, Hook
from ticktrace.integrations._torch import operations, process_groups
from ticktrace.integrations._torch.operations import Operation
from ticktrace.integrations._torch.phases import keep_scriptable

# For each operator, the name of its span. Its first argument is this rank's part, and its last
# one by position is the group.
_COLLECTIVES = {
    "all_reduce": "all_reduce",
    "all_reduce_": "all_reduce",
    "all_reduce_coalesced": "all_reduce",
    "all_reduce_coalesced_": "all_reduce",
    "all_gather_into_tensor": "all_gather",
    "all_gather_into_tensor_out": "all_gather",
    "all_gather_into_tensor_coalesced": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "reduce_scatter_tensor_out": "reduce_scatter",
    "reduce_scatter_tensor_coalesced": "reduce_scatter",
    "all_to_all_single": "all_to_all",
    "broadcast": "broadcast",
    "broadcast_": "broadcast",
}


def hook_operators(hook: Hook, module: Any) -> None:
    """Record each functional collective from its call until `wait_tensor` has returned."""
    torch = module.torch
    calls = _FunctionalCalls(torch)

    def patch(
        namespace: Any, operator: str, before: Any, fast_path: Any = None, *args: str
    ) -> None:
        packet = getattr(namespace, operator, None)
        if packet is None:  # Which operators there are depends on PyTorch's version.
            return
        for owner in (packet.default, packet):
            original = owner._op
            hooked = hook.wrap(original, before)
            if fast_path:  # A `partial` can take the original's attributes.
                hooked = update_wrapper(partial(fast_path(original, hooked, *args)), original)
            owner._op = hooked
        keep_scriptable(torch, packet._op)

    functional = torch.ops._c10d_functional
    for operator, name in _COLLECTIVES.items():
        begin = partial(calls.begin_collective, name, True)
        for namespace in (functional, torch.ops._c10d_functional_autograd):
            patch(namespace, operator, begin, backend.FunctionalLaunch, name)
    reshard = partial(calls.begin_collective, "all_to_all", False)
    patch(torch.ops._dtensor, "shard_dim_alltoall", reshard)
    patch(functional, "isend", partial(calls.begin_message, "isend"))
    patch(functional, "irecv", partial(calls.begin_message, "irecv"))
    patch(functional, "batch_p2p_ops", calls.begin_messages)
    patch(functional, "wait_tensor", calls.begin_wait, backend.FunctionalWait)


class _FunctionalCalls:
    """Turns the calls of functional collectives into operations."""

    def __init__(self, torch: Any) -> None:
        self._plain_types = (torch.Tensor, torch.nn.Parameter)
        self._count_dispatch_modes = torch._C._len_torch_dispatch_stack
        self._has_function_mode = torch._C._is_torch_function_mode_enabled

    def begin_collective(
        self, name: str, is_async: bool, /, *args: Any, **kwargs: Any
    ) -> AfterCall | None:
        """Begin a collective of one tensor, or of a list of them."""
        if not args or not self._reaches_backend(args[0]):
            return None
        group = kwargs.get("group_name") or args[-1]
        known = process_groups.describe_by_name(group)
        if known is None:
            return None
        known.allow_fast_path(group if isinstance(group, str) else id(group))
        operation = operations.launch(name, known.group, known.has_nccl, args[:1], is_async)
        return partial(_end_launch, [operation]) if operation else None

    def begin_message(
        self, kind: str, tensor: Any, peer: int, tag: int, group_name: str
    ) -> AfterCall | None:
        """Begin a send or a receive."""
        return self.begin_messages([kind], [peer], [tag], [tensor], group_name)

    def begin_messages(
        self, kinds: list[str], peers: list[int], tags: list[int], tensors: Any, group_name: str
    ) -> AfterCall | None:
        """Begin a batch of sends and receives."""
        if not self._reaches_backend(tensors):
            return None
        known = process_groups.describe_by_name(group_name)
        if known is None:
            return None
        launched = []
        for kind, peer, tensor in zip(kinds, peers, tensors):
            name = "send" if kind == "isend" else "recv"
            sender, receiver = (known.rank, peer) if name == "send" else (peer, known.rank)
            pair = known.group.pair(sender, receiver)
            operation = operations.launch(name, pair, known.has_nccl, [tensor], is_async=True)
            if operation:
                launched.append(operation)
        return partial(_end_launch, launched) if launched else None

    def begin_wait(self, tensor: Any) -> AfterCall | None:
        """Begin the wait for a result. PyTorch knows that by its storage, which views share."""
        if not self._reaches_backend(tensor):
            return None
        return operations.begin_wait(_storage_of(tensor))

    def _reaches_backend(self, tensors: Any) -> bool:
        """Whether a call with these runs as it is.

        A subclass or a mode makes the call again with plain tensors, or only traces it.
        """
        if self._count_dispatch_modes() or self._has_function_mode():
            return False
        if isinstance(tensors, (list, tuple)):
            return bool(tensors) and all(map(self._reaches_backend, tensors))
        return type(tensors) in self._plain_types and not tensors.is_meta


def _end_launch(launched: list[Operation], result: Any) -> None:
    outputs = result if isinstance(result, (list, tuple)) else [result]
    for index, operation in enumerate(launched):
        operation.end_launch(None)
        if result is RAISED or not operation.is_async:
            operation.end()
            continue
        # A coalesced collective has several outputs, and a batch has one for each message.
        for output in outputs if len(launched) == 1 else outputs[index : index + 1]:
            storage = _storage_of(output)
            if storage is None:
                operation.end()
            else:
                operations.follow(storage, operation)


def _storage_of(tensor: Any) -> object | None:
    try:
        storage: object = tensor.untyped_storage()
    except RuntimeError as error:  # A tensor of `torch.func` has none.
        raise_if_from_handler(error)
        return None
    return storage
