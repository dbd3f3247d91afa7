"""Collectives, at the methods of ProcessGroup.

The functions of `torch.distributed` stay as they are, since `torch.compile` and
`batch_isend_irecv` know them by identity.
"""

from __future__ import annotations

import atexit
import time
import weakref
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ticktrace._shared import process_identity
from ticktrace._shared.interrupts import raise_if_from_handler
from ticktrace._shared.text import encode
from ticktrace._stream import init, process
from ticktrace._training import encode_ranks, next_seq
from ticktrace._writer import backend
from ticktrace.integrations._hooks import RAISED, AfterCall, Hook, undo_if_interrupted
from ticktrace.integrations._torch import cuda

if TYPE_CHECKING:
    from ticktrace._native import Span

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
}
_POINT_TO_POINT = ("send", "recv")
_MAX_EXIT_POLLS = 50
_EXIT_POLL_SECONDS = 0.02

# By the id of a Work: what a wait for it begins, and the weak references that note its going.
_awaited_works: dict[int, tuple[Callable[[], AfterCall], object]] = {}
_pending_callbacks: set[object] = set()  # weak references to those that a future still holds
_has_added_callbacks = False


class _GroupDescription(NamedTuple):
    """What is recorded of a process group, or of one direction between two of its ranks."""

    name: str
    members: list[int]
    ranks_json: str | None  # None is every rank
    has_nccl: bool  # It may have another back end too, for tensors on the CPU.


def hook_groups(hook: Hook, c10d: Any) -> None:
    """Record each collective from its call until it is done, and learn this process's rank."""
    groups: weakref.WeakKeyDictionary[Any, _GroupDescription | None] = weakref.WeakKeyDictionary()

    def begin(
        name: str, tensors_index: int, process_group: Any, /, *args: Any, **kwargs: Any
    ) -> AfterCall | None:
        try:
            group = groups[process_group]
        except KeyError:
            group = _describe_group(c10d, process_group)
            groups[process_group] = group
        if group is None:
            return None
        if name == "send":
            group = _describe_pair(group, sender=process_group.rank(), receiver=args[1])
        elif name == "recv":
            group = _describe_pair(group, sender=args[1], receiver=process_group.rank())
        options = kwargs.get("opts")
        if not options and args:
            options = args[-1]
        tensors = args[tensors_index : tensors_index + 1]  # A barrier may have no arguments.
        return _begin_collective(name, group, tensors, getattr(options, "asyncOp", True))

    def begin_wait(work: Any, *args: Any, **kwargs: Any) -> AfterCall | None:
        awaited = _awaited_works.get(id(work))
        if not awaited:
            return None
        begin_this_wait, _ = awaited
        return begin_this_wait()

    def adopt_rank(world: Any) -> None:
        """Take the rank from the default group: `mp.spawn` gives it to nothing else."""
        if not isinstance(world, c10d.ProcessGroup):
            return
        if process_identity.adopt_group_rank(world.rank(), world.size()):
            init()

    def begin_buffer_broadcast(process_group: Any, tensors: Any, *args: Any) -> AfterCall | None:
        return begin("broadcast", 0, process_group, tensors)

    atexit.register(_let_callbacks_finish)
    hook.patch(c10d.Work, "wait", begin_wait)
    hook.patch(c10d, "_update_default_pg", adopt_rank)
    hook.patch(c10d.torch.distributed, "_broadcast_coalesced", begin_buffer_broadcast)
    for method, (name, tensors_index) in _METHODS.items():
        original = getattr(c10d.ProcessGroup, method, None)
        if original:
            wrapper = hook.wrap(original, partial(begin, name, tensors_index))
            descriptor = _ExactClassMethod(c10d.ProcessGroup, method, wrapper)
            setattr(c10d.ProcessGroup, method, descriptor)


class _ExactClassMethod:
    """A method that is wrapped for instances of its own class alone.

    Subclasses keep the original: C++ would take a wrapper for their override, and loop.
    """

    def __init__(self, owner: type, name: str, wrapper: Any) -> None:
        self._owner = owner
        self._original = vars(owner)[name]
        self._wrapper = wrapper

    def __get__(self, group: object, owner: type | None = None) -> Any:
        method = self._wrapper if type(group) is self._owner else self._original
        return method.__get__(group, owner)


def _describe_group(c10d: Any, group: Any) -> _GroupDescription | None:
    """Describe a group, unless its members are unknown because `new_group` did not make it."""
    if group not in c10d._world.pg_group_ranks:
        return None
    members = c10d.get_process_group_ranks(group)
    name = "world" if group is c10d._world.default_pg else str(group.group_name)
    if getattr(group, "group_desc", "undefined") not in ("undefined", "default_pg", ""):
        name = f"{group.group_desc} {name}"
    ranks_json = None if len(members) == c10d.get_world_size() else encode_ranks(members)
    # `get_backend` says "undefined" where `init_process_group` was given no back end.
    has_nccl = "nccl" in c10d.get_backend_config(group)
    return _GroupDescription(name, members, ranks_json, has_nccl)


def _describe_pair(group: _GroupDescription, sender: int, receiver: int) -> _GroupDescription:
    """Describe one direction between two ranks of a group, as a group of its own.

    Each direction counts by itself, since the two ranks may post theirs in different orders.
    """
    pair = [group.members[sender], group.members[receiver]]
    name = f"{group.name} {pair[0]}>{pair[1]}"
    return _GroupDescription(name, pair, encode_ranks(pair), group.has_nccl)


def _begin_collective(
    name: str, group: _GroupDescription, tensors: Any, is_async: bool
) -> AfterCall | None:
    stream = process.current()
    if stream is None or stream.open_collectives:  # The script records this one itself.
        return None
    size_bytes, tensor = _measure(tensors)
    seq = next_seq(stream, group.name, group.ranks_json)
    args = _args_template(group.name, group.ranks_json) % (seq, size_bytes)
    collective_span = backend.make_span(name, "collective", args)
    undo_if_interrupted(collective_span._cancel)
    is_nccl = group.has_nccl and (tensor is None or tensor.is_cuda)
    if is_nccl and tensor is not None:
        interval = cuda.begin_collective(tensor.device, collective_span, group.name, seq)
        if interval:
            return partial(_end_launch, interval)
    is_range = is_async and name not in _POINT_TO_POINT
    if is_range:
        collective_span._range()
    else:
        collective_span.__enter__()
    # Gloo's send has no future. NCCL's is done at the launch, and to use it holds back memory.
    has_future = is_range and not is_nccl

    def end_call(work: Any) -> None:
        if work is RAISED or work is None:
            collective_span.__exit__()
            return
        future = _get_future(work) if has_future else None
        if future is None:
            _follow(work, on_waited=collective_span.__exit__, on_dropped=collective_span.__exit__)
        else:
            _end_when_done(future, collective_span)

    return end_call


def _end_launch(interval: cuda.DeviceInterval, work: Any) -> None:
    interval.end_launch()
    if work is RAISED or work is None:
        interval.end()
    else:
        _follow(
            work,
            on_waited=interval.end,
            on_dropped=interval.drop_callback(),
            on_wait=interval.restart,
        )


def _get_future(work: Any) -> Any:
    try:
        return work.get_future()
    except RuntimeError as error:  # Not every back end has futures.
        raise_if_from_handler(error)
        return None


@lru_cache(maxsize=1024)
def _args_template(group: str, ranks_json: str | None) -> bytes:
    """Return the JSON of a collective's arguments, with `%d` for its seq and its bytes."""
    name = encode(group).replace("%", "%%")
    return f'{{"group":{name},"seq":%d,"bytes":%d,"ranks":{ranks_json or "null"}}}'.encode()


def _end_when_done(future: Any, collective_span: Span) -> None:
    global _has_added_callbacks
    # The callback has no Python frame, which is slow to set up on a thread of the back end's.
    callback = partial(collective_span.__exit__)
    _has_added_callbacks = True
    _pending_callbacks.add(weakref.ref(callback, _pending_callbacks.discard))
    future.add_done_callback(callback)


def _let_callbacks_finish() -> None:
    """Wait briefly at exit: a callback on a back end's thread aborts a Python that shuts down."""
    if not _has_added_callbacks:
        return
    for _ in range(_MAX_EXIT_POLLS):
        was_idle = not _pending_callbacks
        time.sleep(_EXIT_POLL_SECONDS)
        if was_idle:
            return


def _follow(
    work: Any,
    on_waited: Callable[[], object],
    on_dropped: Callable[[Any], object],
    on_wait: Callable[[], object] = lambda: None,
) -> None:
    """Call back around the job's own `wait()` for a Work, or when it lets go of it without one.

    `on_dropped` has to be native code: Python would swallow a signal handler's exception there.
    """
    key = id(work)

    def begin_wait() -> AfterCall:
        on_wait()
        return end_wait

    def end_wait(result: object) -> None:
        on_waited()
        _awaited_works.pop(key, None)

    forget = partial(_awaited_works.pop, key)
    references = [weakref.ref(work, forget), weakref.ref(work, on_dropped)]
    _awaited_works[key] = (begin_wait, references)


def _measure(items: Any) -> tuple[int, Any]:
    """Return the bytes of the tensors among `items`, in lists or not, and one of those tensors."""
    size_bytes = 0
    tensor = None
    for item in items:
        if isinstance(item, (list, tuple)):
            inner_bytes, inner_tensor = _measure(item)
            size_bytes += inner_bytes
            if tensor is None:
                tensor = inner_tensor
        elif hasattr(item, "element_size"):
            values = item._values() if item.is_sparse else item
            size_bytes += values.numel() * values.element_size()
            tensor = item
    return size_bytes, tensor
