"""Steps and collectives: the spans that make a process a trainer."""

from __future__ import annotations

import sys
from _thread import get_ident
from _weakref import ref  # `weakref` is slow to load
from itertools import count

from ticktrace import _collector
from ticktrace._decorate import decorate, is_function
from ticktrace._shared import layout
from ticktrace._shared.interrupts import raise_if_from_handler
from ticktrace._shared.text import Encoded, as_name
from ticktrace._shared.warn import warn_once
from ticktrace._stream import process
from ticktrace._writer import span

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from types import FrameType
    from typing import Any, TypeVar

    from ticktrace._native import Span
    from ticktrace._stream import Stream

    _T = TypeVar("_T")
    _F = TypeVar("_F", bound=Callable[..., Any])

_MOST_GROUPS = 4096
_CAN_BE_SUSPENDED = 0x20 | 0x80 | 0x200  # inspect's CO_GENERATOR, CO_COROUTINE, CO_ASYNC_GENERATOR


class Entry:
    """One entry into a step or a collective. It may be ended at any point, and again.

    An exception from a signal handler can keep the block's `__exit__` from doing so. The entry is
    then ended once that shows.
    """

    def __init__(self, block: object, stream: Stream | None, timed: Span, step: int | None) -> None:
        self._stream = stream
        self._timed = timed
        self._step = step
        self._block = ref(block)
        frame = sys._getframe(2)
        self._statement = get_ident(), frame.f_code, frame.f_lasti  # the script's `with`
        if stream:
            for earlier in list(stream.entries):
                if earlier._is_left(self, frame):
                    earlier.end(keep=True)
            stream.entries[self] = None

    @property
    def is_abandoned(self) -> bool:
        """The script has let go of its block."""
        return self._block() is None

    def _is_left(self, later: Entry, frame: FrameType) -> bool:
        """Its `with` enters the same block again, and not from a recursive call or another task."""
        if self._block() is not later._block() or self._statement != later._statement:
            return False
        caller = frame.f_back
        while caller and caller.f_code is not frame.f_code:
            caller = caller.f_back
        return caller is None and not frame.f_code.co_flags & _CAN_BE_SUSPENDED

    def end(self, keep: bool) -> None:
        if keep:
            self._timed.__exit__()
        else:
            self._timed._cancel()
        stream = self._stream
        if stream and stream is process.stream:
            if self._step is not None:
                _collector.record(self._step if keep else layout.NO_STEP, 0)
                stream.close_step(self._step, keep)
            stream.own_collectives.discard(self)
            stream.entries.pop(self, None)


class _Step:
    def __init__(self, number: int | None) -> None:
        self._number = number
        self._entries: list[Entry] = []

    def __enter__(self) -> None:
        stream = process.current()
        timed = span("step", "step")
        if stream is None:
            self._entries.append(Entry(self, None, timed, None))
        else:
            if stream.loop and not stream.own_steps:
                stream.loop.rest(failed=False)
            _collector.watch()
            _collector.record(stream.ring.header[layout.STEP], 0)
            stream.own_steps = True
            stream.ring.header[layout.ROLE] = layout.TRAINER
            number = stream.next_step if self._number is None else self._number
            self._entries.append(Entry(self, stream, timed, number))
            stream.open_step(number)
        timed.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._leave(keep=True)

    def __call__(self, function: _F) -> _F:
        return decorate(lambda: _Step(self._number), function)  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[object, ...]:
        return _Step, (self._number,)

    def _leave(self, keep: bool) -> None:
        if self._entries:
            self._entries.pop().end(keep)


def step(number: int | None = None) -> _Step:
    """Time one training step, with `with` or as a decorator.

    Steps count from 0 and continue across loops; `number` sets this one, and those that follow.
    """
    if is_function(number):
        return _Step(None)(number)  # type: ignore[type-var, return-value]
    if number is not None:
        try:
            number = range(1 << 62).index(number.__index__())
        except Exception as error:
            raise_if_from_handler(error)
            warn_once("step", f"step number is {as_name(number)}, expected a whole number from 0")
            number = None
    return _Step(number)


class _Steps:
    """Stands in for its iterable. Each loop owns its generator, so `break` ends the step."""

    def __init__(self, items: Any) -> None:
        self._items = items
        self._by_hand: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return self._by_hand or _in_steps(self._items)

    def __next__(self) -> Any:
        self._by_hand = iter(self)
        return next(self._by_hand)

    def __len__(self) -> int:
        return len(self._items)

    def __bool__(self) -> bool:
        return bool(self._items)


def steps(items: Iterable[_T]) -> Iterator[_T]:
    """Yield each item inside a step of its own, with the wait for it recorded as `data`."""
    return _Steps(items)


def _in_steps(items: Iterable[_T]) -> Iterator[_T]:
    iterator = None
    while True:
        current = _Step(None)
        with current:
            with span("data", "data") as wait:
                if iterator is None:
                    iterator = iter(items)  # A loader starts its workers here.
                try:
                    item = [next(iterator)]
                except StopIteration:
                    wait._cancel()
                    current._leave(keep=False)
                    return
            yield item.pop()  # This frame must not keep a batch in memory.


def next_seq(stream: Stream, group: str, ranks: object) -> int:
    stream.ring.header[layout.ROLE] = layout.TRAINER
    if (group, ranks) not in stream.groups and len(stream.groups) >= _MOST_GROUPS:
        stream.groups.pop(next(iter(stream.groups)), None)
    return stream.groups.setdefault((group, ranks), count().__next__)()


def encode_ranks(ranks: Iterable[int]) -> Encoded:
    return Encoded(repr(sorted(set(map(int, ranks)))).replace(" ", ""))


class _Collective:
    def __init__(self, name: str, group: str, ranks: object, args: dict[str, object]) -> None:
        self._name, self._group, self._ranks, self._args = name, group, ranks, args
        self._entries: list[Entry] = []

    def __enter__(self) -> None:
        args: dict[str, object] = {}
        if stream := process.current():
            seq = next_seq(stream, self._group, self._ranks)
            # An open span shows only the beginning of its arguments, so the long one is last.
            args = {"group": self._group, "seq": seq, "ranks": self._ranks, **self._args}
        timed = process.make_span(self._name, "collective", args)
        entry = Entry(self, stream, timed, None)
        if stream:
            stream.own_collectives.add(entry)
        timed.__enter__()
        self._entries.append(entry)

    def __exit__(self, *exception: object) -> None:
        if self._entries:
            self._entries.pop().end(keep=True)

    def __call__(self, function: _F) -> _F:
        return decorate(  # type: ignore[no-any-return]
            lambda: _Collective(self._name, self._group, self._ranks, self._args), function
        )


def collective(
    name: str, group: str = "world", ranks: Iterable[int] | None = None, **args: object
) -> _Collective:
    """Time an operation that all of `ranks` take part in (None: every rank of the job).

    The calls of one group are numbered from 0 as `seq`, which matches them across ranks.
    """
    function: Any = name
    if is_function(function):
        return collective(function.__qualname__)(function)  # type: ignore[no-any-return]
    members = None
    if ranks is not None:
        try:
            members = encode_ranks(ranks)
        except Exception as error:
            raise_if_from_handler(error)
            warn_once("ranks", f"ranks of {as_name(name)!r} are not numbers; assuming every rank")
    return _Collective(name, as_name(group), members, args)
