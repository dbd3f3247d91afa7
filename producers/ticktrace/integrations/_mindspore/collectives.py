"""Collectives in PyNative mode, at the calls of MindSpore's primitives.

The functions that call the primitives stay as they are, since the graph compiler reads their
source. MindSpore only queues an operator, so every collective is asynchronous: the job blocks
wherever it next needs the result. Without a handle to wait for, the span is just the launch.
"""

from __future__ import annotations

import inspect
import math
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

from ticktrace._shared.interrupts import raise_if_from_handler
from ticktrace.integrations._groups import Group, wait_span
from ticktrace.integrations._hooks import AfterCall, Hook, undo_if_interrupted

if TYPE_CHECKING:
    from ticktrace._native import Span

# The primitives of `mindspore.ops`, which are given their group when they are made.
_CLASSIC_PRIMITIVES = {
    "AllReduce": "all_reduce",
    "AllGather": "all_gather",
    "AllGatherV": "all_gather",
    "ReduceScatter": "reduce_scatter",
    "ReduceScatterV": "reduce_scatter",
    "AlltoAll": "all_to_all",
    "AlltoAllV": "all_to_all",
    "AlltoAllVC": "all_to_all",
    "Broadcast": "broadcast",
    "Reduce": "reduce",
    "CollectiveGather": "gather",
    "CollectiveScatter": "scatter",
    "Barrier": "barrier",
    "Send": "send",
    "Receive": "recv",
}
# The primitives behind `ops.communication`, `mint.distributed` and `communication.comm_func`, which
# are given it in each call: the name of the span, and the argument that has this rank's part.
_GENERATED_PRIMITIVES = {
    "DistCommAllReduce": ("all_reduce", "input"),
    "InnerCommAllReduce": ("all_reduce", "input"),
    "DistCommAllGather": ("all_gather", "input"),
    "DistCommAllGatherIntoTensor": ("all_gather", "input"),
    "DistCommAllGatherIntoTensorUneven": ("all_gather", "input"),
    "InnerCommAllGather": ("all_gather", "input"),
    "DistCommReduceScatter": ("reduce_scatter", "input_list"),
    "DistCommReduceScatterTensor": ("reduce_scatter", "input"),
    "DistCommReduceScatterTensorUneven": ("reduce_scatter", "input"),
    "InnerCommReduceScatter": ("reduce_scatter", "input"),
    "DistCommAllToAllV": ("all_to_all", "input"),
    "DistCommAllToAllVC": ("all_to_all", "input"),
    "DistCommAllToAllVSingle": ("all_to_all", "input"),
    "InnerCommAllToAllV": ("all_to_all", "input"),
    "DistCommBroadcast": ("broadcast", "input"),
    "DistCommReduce": ("reduce", "input"),
    "DistCommGather": ("gather", "input"),
    "DistCommGatherIntoTensor": ("gather", "input"),
    "DistCommScatter": ("scatter", "other"),
    "DistCommScatterTensor": ("scatter", "other"),
    "DistCommBarrier": ("barrier", "input"),
    "DistCommIsend": ("send", "input"),
    "InnerCommIsend": ("send", "input"),
    "DistCommIrecv": ("recv", "input"),
    "InnerCommIrecv": ("recv", "input"),
}
_BATCH_PRIMITIVE = "DistCommBatchIsendIrecv"

# By the id of a handle: the spans that a wait for it ends, and weak references that note its going.
_awaited_handles: dict[int, tuple[list[Span], object]] = {}


def hook_primitives(hook: Hook, mindspore: Any) -> None:
    """Record each collective that runs outside a compiled graph, and each wait for a handle."""
    recorder = _Recorder(mindspore)
    for class_name, name in _CLASSIC_PRIMITIVES.items():
        primitive = getattr(mindspore.ops.operations.comm_ops, class_name, None)
        if primitive:
            hook.patch(primitive, "__call__", partial(recorder.begin_classic, name))
    generated = mindspore.ops.auto_generate.gen_ops_prim
    for class_name, (name, part) in _GENERATED_PRIMITIVES.items():
        primitive = getattr(generated, class_name, None)
        if primitive:
            parameters = tuple(inspect.signature(primitive.__call__).parameters)
            begin = partial(recorder.begin_generated, name, part, parameters)
            hook.patch(primitive, "__call__", begin)
    if hasattr(generated, _BATCH_PRIMITIVE):
        hook.patch(getattr(generated, _BATCH_PRIMITIVE), "__call__", recorder.begin_batch)
    hook.patch(mindspore.nn.DistributedGradReducer, "__call__", recorder.begin_reducer)
    for method in ("create_group", "destroy_group"):
        hook.patch(mindspore._c_expression.CollectiveManager, method, recorder.forget_groups)
    # The handles that a script sees pass their `wait` on to one of these.
    hook.patch(mindspore._c_expression.CommHandle, "wait", _begin_wait)


class _Recorder:
    """Begins the span of each kind of call, and returns what ends it."""

    def __init__(self, mindspore: Any) -> None:
        self._mindspore = mindspore
        self._communication = mindspore.communication
        self._jit_context = mindspore.ops.primitive.jit_context
        self._is_in_reducer = False
        self._groups: dict[str, Group] = {}  # by MindSpore's name

    def forget_groups(self, *args: Any, **kwargs: Any) -> None:
        """Note that a group is being made or destroyed, so that its name changes its meaning."""
        self._groups.clear()

    def begin_classic(
        self, name: str, primitive: Any, /, *args: Any, **kwargs: Any
    ) -> AfterCall | None:
        """Begin the call of a primitive such as `ops.AllReduce`."""
        if name == "recv":
            size_bytes = self._size_of_shape(primitive.shape, primitive.dtype)
        else:
            size_bytes = _size_of(args[:1])
        peer = primitive.rank if name in ("send", "recv") else None
        collective_span = self._span(name, primitive.group, size_bytes, peer=peer)
        return _begin_launch(collective_span)

    def begin_generated(
        self, name: str, part: str, parameters: tuple[str, ...], /, *args: Any, **kwargs: Any
    ) -> AfterCall | None:
        """Begin the call of a primitive whose arguments have the names in `parameters`."""
        given = dict(zip(parameters, args), **kwargs)
        if "shape" in given:
            size_bytes = self._size_of_shape(given["shape"], given["dtype"])
        else:
            size_bytes = _size_of(given.get(part))
        peer = given.get("dst" if name == "send" else "src")
        collective_span = self._span(name, given["group"], size_bytes, peer)
        if given.get("async_op", True):
            return _begin_with_handle([collective_span])
        return _begin_launch(collective_span)

    def begin_batch(
        self, primitive: Any, tensors: Any, group: str, kinds: list[int], peers: list[int]
    ) -> AfterCall | None:
        """Begin the sends and receives of `batch_isend_irecv`, which share one handle."""
        send_kind = self._mindspore.ops.function.comm_func.TYPE_ISEND
        spans = [
            self._span("send" if kind == send_kind else "recv", group, _size_of(tensor), peer)
            for tensor, kind, peer in zip(tensors, kinds, peers)
        ]
        return _begin_with_handle(spans)

    def begin_reducer(self, reducer: Any, /, *args: Any, **kwargs: Any) -> AfterCall | None:
        """Begin one all-reduce for all gradients, since a compiled graph hides the single ones."""
        primitive = reducer.op_list[0] if reducer.split_fusion else reducer.allreduce
        size_bytes = _size_of([*args, *kwargs.values()])
        end_span = _begin_launch(self._span("all_reduce", primitive.group, size_bytes))
        if not end_span:
            return None

        def leave() -> None:
            self._is_in_reducer = False

        def end_call(result: object) -> None:
            leave()
            end_span(result)

        undo_if_interrupted(leave)
        self._is_in_reducer = True  # With the compiler off, the reducer calls its primitives.
        return end_call

    def _span(
        self, name: str, group_name: str, size_bytes: int, peer: int | None = None
    ) -> Span | None:
        """Return the span of a group's next collective. `peer` is a rank within the group."""
        communication = self._communication
        if self._is_in_reducer or self._jit_context() or not communication.GlobalComm.INITED:
            return None
        if not isinstance(group_name, str):  # The collective itself reports that.
            return None
        group = self._groups.get(group_name) or self._describe(group_name)
        if group is None:
            return None
        if name == "send" and peer is not None:
            group = group.pair(communication.get_rank(group_name), peer)
        elif name == "recv" and peer is not None:
            group = group.pair(peer, communication.get_rank(group_name))
        return group.span(name, size_bytes, is_async=True)

    def _describe(self, group_name: str) -> Group | None:
        """Ask for a group's members, which takes long in a large one, and remember them."""
        communication = self._communication
        try:
            members = list(communication.get_process_group_ranks(group_name))
        except (RuntimeError, TypeError, ValueError) as error:
            raise_if_from_handler(error)
            return None  # There is no such group, which the collective itself reports.
        # A primitive that is made with the default group has Ascend's name for it.
        is_world = group_name in (communication.GlobalComm.WORLD_COMM_GROUP, "hccl_world_group")
        group = Group("world" if is_world else group_name, members, communication.get_group_size())
        self._groups[group_name] = group
        return group

    def _size_of_shape(self, shape: Any, dtype: Any) -> int:
        return int(math.prod(shape) * self._mindspore.common.dtype.type_size_in_bytes(dtype))


def _begin_launch(collective_span: Span | None) -> AfterCall | None:
    if collective_span is None:
        return None
    undo_if_interrupted(collective_span.__exit__)
    collective_span.__enter__()
    return collective_span.__exit__


def _begin_with_handle(candidates: list[Span | None]) -> AfterCall | None:
    """Open spans that last until the job has waited for the call's handle, or let go of it."""
    spans = [each for each in candidates if each is not None]
    if not spans:
        return None
    for each in spans:
        undo_if_interrupted(each._cancel)
        each._range()

    def end_call(result: object) -> None:
        handle = result[-1] if isinstance(result, tuple) else None
        if not hasattr(handle, "wait"):
            _end(spans)
            return
        key = id(handle)
        # These callbacks are native code: Python would swallow a signal handler's exception there.
        references = [weakref.ref(handle, each.__exit__) for each in spans]
        references.append(weakref.ref(handle, partial(_awaited_handles.pop, key)))
        _awaited_handles[key] = (spans, references)

    return end_call


def _begin_wait(handle: Any, *args: Any, **kwargs: Any) -> AfterCall | None:
    awaited = _awaited_handles.get(id(handle))
    if not awaited:
        return None
    spans, _ = awaited
    blocked_span = wait_span(spans[0])
    undo_if_interrupted(blocked_span.__exit__)
    blocked_span.__enter__()

    def end_wait(result: object) -> None:
        _end([blocked_span, *spans])
        _awaited_handles.pop(id(handle), None)

    return end_wait


def _end(spans: list[Span]) -> None:
    for each in spans:
        each.__exit__()


def _size_of(value: Any) -> int:
    """Return the bytes of a tensor, or of those in a list."""
    if isinstance(value, (list, tuple)):
        return sum(map(_size_of, value))
    return int(getattr(value, "nbytes", 0))
