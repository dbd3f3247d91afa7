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
from ticktrace.integrations._hooks import RAISED, End, Hook, if_cut_short
from ticktrace.integrations._torch import cuda

if TYPE_CHECKING:
    from ticktrace._native import Span

# By name, the methods: each with the position of the argument that has this rank's part.
_METHODS = {
    "all_reduce": {"allreduce": 0, "allreduce_coalesced": 0},
    "all_gather": dict.fromkeys(
        (
            *("allgather", "allgather_coalesced", "_allgather_base"),
            *("allgather_into_tensor_coalesced", "all_gather_single"),
            "all_gather_single_coalesced",
        ),
        1,
    ),
    "reduce_scatter": dict.fromkeys(
        (
            *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
            *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
        ),
        1,
    ),
    "all_to_all": {"alltoall": 1, "alltoall_base": 1, "all_to_all_single": 1},
    "broadcast": {"broadcast": 0},
    "reduce": {"reduce": 0},
    "gather": {"gather": 1},
    "scatter": {"scatter": 0},
    "barrier": {"barrier": 0, "monitored_barrier": 0},
    "send": {"send": 0},
    "recv": {"recv": 0},
}


class _Group(NamedTuple):
    name: str
    members: list[int]
    ranks: str | None  # as JSON; None is every rank
    has_nccl: bool  # It may have another back end too, for tensors on the CPU.


# By the id of a Work: what a wait for it begins, and the weak references that note its going.
_awaited: dict[int, tuple[Callable[[], End], object]] = {}
_in_flight: set[object] = set()
_has_called_back = False
_EXIT_TURNS, _EXIT_SECONDS = 50, 0.02


def hook_groups(hook: Hook, c10d: Any) -> None:
    groups: weakref.WeakKeyDictionary[Any, _Group | None] = weakref.WeakKeyDictionary()

    def begin(name: str, at: int, process_group: Any, /, *args: Any, **kwargs: Any) -> End | None:
        try:
            group = groups[process_group]
        except KeyError:
            group = groups[process_group] = _describe(c10d, process_group)
        if group is None:
            return None
        if name in ("send", "recv"):
            group = _pair(group, process_group.rank(), args[1], name == "send")
        options = kwargs.get("opts") or (args[-1] if args else None)
        return _begin(name, group, args[at : at + 1], getattr(options, "asyncOp", True))

    def begin_wait(work: Any, *args: Any, **kwargs: Any) -> End | None:
        found = _awaited.get(id(work))
        return found[0]() if found else None

    def take_rank(world: Any) -> None:
        """`mp.spawn` gives the rank to `init_process_group` alone."""
        if isinstance(world, c10d.ProcessGroup) and process_identity.take_group_rank(
            world.rank(), world.size()
        ):
            init()

    def begin_buffers(process_group: Any, tensors: Any, *args: Any) -> End | None:
        return begin("broadcast", 0, process_group, tensors)

    atexit.register(_let_callbacks_finish)
    hook.patch(c10d.Work, "wait", begin_wait)
    hook.patch(c10d, "_update_default_pg", take_rank)
    hook.patch(c10d.torch.distributed, "_broadcast_coalesced", begin_buffers)
    for name, methods in _METHODS.items():
        for method, at in methods.items():
            if original := getattr(c10d.ProcessGroup, method, None):
                wrapper = hook.wrap(original, partial(begin, name, at))
                setattr(c10d.ProcessGroup, method, _Method(c10d.ProcessGroup, method, wrapper))


class _Method:
    """Subclasses keep the original: C++ would take a wrapper for their override, and loop."""

    def __init__(self, owner: type, name: str, wrapper: Any) -> None:
        self._owner, self._original, self._wrapper = owner, vars(owner)[name], wrapper

    def __get__(self, group: object, owner: type | None = None) -> Any:
        method = self._wrapper if type(group) is self._owner else self._original
        return method.__get__(group, owner)


def _describe(c10d: Any, group: Any) -> _Group | None:
    """None for a group that was not made by `new_group` or the like, so has no known members."""
    if group not in c10d._world.pg_group_ranks:
        return None
    members = c10d.get_process_group_ranks(group)
    name = "world" if group is c10d._world.default_pg else str(group.group_name)
    if getattr(group, "group_desc", "undefined") not in ("undefined", "default_pg", ""):
        name = f"{group.group_desc} {name}"
    ranks = None if len(members) == c10d.get_world_size() else encode_ranks(members)
    # `get_backend` says "undefined" where `init_process_group` was given no back end.
    return _Group(name, members, ranks, "nccl" in c10d.get_backend_config(group))


def _pair(group: _Group, own: int, other: int, sends: bool) -> _Group:
    """Each direction counts by itself: the two ranks may post theirs in different orders."""
    pair = [group.members[rank] for rank in ((own, other) if sends else (other, own))]
    return _Group(f"{group.name} {pair[0]}>{pair[1]}", pair, encode_ranks(pair), group.has_nccl)


def _begin(name: str, group: _Group, given: Any, is_async: bool) -> End | None:
    stream = process.current()
    if stream is None or stream.own_collectives:
        return None
    size, tensor = _measure(given)
    seq = next_seq(stream, group.name, group.ranks)
    args = _template(group.name, group.ranks) % (seq, size)
    timed = backend.make_span(name, "collective", args)
    if_cut_short(timed._cancel)
    is_nccl = group.has_nccl and (tensor is None or tensor.is_cuda)
    if is_nccl and tensor is not None:
        on_device = cuda.begin_collective(tensor.device, timed, group.name, seq)
        if on_device:
            return partial(_end_launch, on_device)
    is_direct = name in ("send", "recv")
    timed._range() if is_async and not is_direct else timed.__enter__()
    # Gloo's send has no future. NCCL's is done at the launch, and to use it holds back memory.
    has_future = is_async and not is_direct and not is_nccl

    def end(work: Any) -> None:
        if work is RAISED or work is None:
            timed.__exit__()
            return
        future = _future(work) if has_future else None
        if future is None:
            _await(work, on_waited=timed.__exit__, on_dropped=timed.__exit__)
        else:
            _finish_after(future, timed)

    return end


def _end_launch(on_device: cuda.Work, work: Any) -> None:
    on_device.launched()
    if work is RAISED or work is None:
        on_device.end()
    else:
        _await(work, on_device.end, on_device.drop_callback(), on_wait=on_device.restart)


def _future(work: Any) -> Any:
    try:
        return work.get_future()
    except RuntimeError as error:  # Not every back end has futures.
        raise_if_from_handler(error)
        return None


@lru_cache(maxsize=1024)
def _template(group: str, ranks: str | None) -> bytes:
    name = encode(group).replace("%", "%%")
    return f'{{"group":{name},"seq":%d,"bytes":%d,"ranks":{ranks or "null"}}}'.encode()


def _finish_after(future: Any, timed: Span) -> None:
    """With no Python frame, which is slow to set up on a thread of the back end's."""
    global _has_called_back
    done, _has_called_back = partial(timed.__exit__), True
    _in_flight.add(weakref.ref(done, _in_flight.discard))
    future.add_done_callback(done)


def _let_callbacks_finish() -> None:
    """They run on the back end's threads, which abort a Python that is shutting down."""
    for _ in range(_EXIT_TURNS if _has_called_back else 0):
        was_idle = not _in_flight
        time.sleep(_EXIT_SECONDS)
        if was_idle:
            return


def _await(
    work: Any,
    on_waited: Callable[[], object],
    on_dropped: Callable[[Any], object],
    on_wait: Callable[[], object] = lambda: None,
) -> None:
    """Follows the job's own `wait()` for this Work, or its letting go of it without one.

    `on_dropped` has to be native code: Python would swallow a signal handler's exception there.
    """
    key = id(work)

    def begin_wait() -> End:
        on_wait()
        return end_wait

    def end_wait(result: object) -> None:
        on_waited()
        _awaited.pop(key, None)

    callbacks = partial(_awaited.pop, key), on_dropped
    _awaited[key] = begin_wait, [weakref.ref(work, callback) for callback in callbacks]


def _measure(given: Any) -> tuple[int, Any]:
    """The bytes of these tensors, in lists or not, and one of them."""
    size, tensor = 0, None
    for item in given:
        if isinstance(item, (list, tuple)):
            more, inner = _measure(item)
            size, tensor = size + more, inner if tensor is None else tensor
        elif hasattr(item, "element_size"):
            values = item._values() if item.is_sparse else item
            size, tensor = size + values.numel() * values.element_size(), item
    return size, tensor
