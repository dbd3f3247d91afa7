"""The pairing rule, on one partition's halves. Time here is the log's, in milliseconds."""

from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from ticktrace_schemas.batch import Batch

_by_order = attrgetter("order")
_ABOVE_ANY_ID = 1 << 64  # It sorts after every stream id and every index.


@dataclass(slots=True, eq=False)
class Half:
    """The start or the end of a flow, which is one row of a batch."""

    key: tuple[str, ...]  # job, attempt, scope, category, name and key
    is_end: bool
    # (ns, is_relay, stream, index): a total order, so that the order of arrival never decides.
    # A relay is an end and a start at the same instant, with consecutive indexes.
    order: tuple[int, bool, int, int]
    batch: Batch
    row: int
    is_repeat: bool = False  # An earlier worker has had it too.
    is_settled: bool = False  # a start that has been used, or an end that has had its verdict

    @property
    def job(self) -> str:
        """The job that the flow belongs to."""
        return self.key[0]

    @property
    def is_relay(self) -> bool:
        """Whether it belongs to an end and a start at the same instant."""
        return self.order[1]


@dataclass(slots=True)
class _HalvesOfKey:
    """The halves of one key that are held."""

    starts: list[Half] = field(default_factory=list)  # sorted by their order
    ends: dict[Half, None] = field(default_factory=dict)  # an ordered set of those with no verdict


class Matcher:
    """Pairs ends with starts.

    An end gets its verdict one grace period after both it and a start of its key are here. Halves
    that are released without a partner are counted in `unpaired`, under "start" or "end".
    """

    def __init__(self, grace_ms: int, unpaired: Counter[str]) -> None:
        self.pairs: list[tuple[Half, Half]] = []  # (start, end), for the caller to take
        self._grace_ms = grace_ms
        self._unpaired = unpaired
        self._by_key: dict[tuple[str, ...], _HalvesOfKey] = {}
        self._due: deque[tuple[int, Half]] = deque()  # ends, each after the time of its verdict

    def next_due_ms(self) -> int | None:
        """Returns when the next verdict is due, or None if no end is in its grace period."""
        while self._due:
            due_ms, end = self._due[0]
            if not end.is_settled:
                return due_ms
            self._due.popleft()
        return None

    def add(self, half: Half, now_ms: int) -> None:
        """Holds a half until it is released, and begins the grace of ends that can now pair."""
        held = self._by_key.get(half.key)
        if held is None:
            held = self._by_key[half.key] = _HalvesOfKey()
        starts = held.starts
        if half.is_end:
            held.ends[half] = None
            if starts:
                self._due.append((now_ms + self._grace_ms, half))
            return

        position = bisect_left(starts, half.order, key=_by_order)
        if position < len(starts) and starts[position].order == half.order:
            # It was delivered twice. The new copy takes over, and the old one no longer counts.
            earlier_copy = starts[position]
            half.is_settled = earlier_copy.is_settled
            earlier_copy.is_settled = True
            starts[position] = half
            return
        starts.insert(position, half)
        # Ends were waiting if there was no start, or only a relay's own.
        if len(starts) <= 2:
            for end in held.ends:
                if len(starts) == 1 or end.is_relay:
                    self._due.append((now_ms + self._grace_ms, end))

    def advance(self, now_ms: int) -> None:
        """Gives a verdict to each end whose grace period is over."""
        while self._due and self._due[0][0] <= now_ms:
            _, end = self._due.popleft()
            self._decide(end)

    def skip_grace(self, is_wanted: Callable[[Half], bool]) -> None:
        """Gives a verdict at once to the wanted ends that are in their grace period."""
        for _, end in self._due:
            if is_wanted(end):
                self._decide(end)

    def release(self, halves: Iterable[Half]) -> None:
        """Lets go of halves, after giving a verdict to each end that depends on one of them."""
        for half in halves:
            held = self._by_key.get(half.key)
            if half.is_end:
                self._decide(half)
            elif held:
                position = bisect_left(held.starts, half.order, key=_by_order)
                if position < len(held.starts) and held.starts[position] is half:
                    dependents = [end for end in held.ends if _best_start(held.starts, end) is half]
                    for end in dependents:
                        self._decide(end)
                    del held.starts[position]

            # What became of a half that is read again is not known: its partner may be gone.
            if not half.is_settled and not half.is_repeat:
                self._unpaired["end" if half.is_end else "start"] += 1
            half.is_settled = True
            if held:
                held.ends.pop(half, None)
                if not held.starts and not held.ends:
                    del self._by_key[half.key]

    def _decide(self, end: Half) -> None:
        """Pairs an end with its best start. Without one, the end goes on waiting."""
        if end.is_settled:
            return
        held = self._by_key[end.key]
        start = _best_start(held.starts, end)
        if start:
            start.is_settled = True
            end.is_settled = True
            del held.ends[end]
            self.pairs.append((start, end))


def _best_start(starts: list[Half], end: Half) -> Half | None:
    """Returns the latest start at or before the end; failing that, the earliest after it.

    A relay's end never pairs with the same relay's start.
    """
    ns, is_relay, stream, index = end.order
    # An ordinary end comes after every start of the same nanosecond.
    upper_bound = end.order if is_relay else (ns, True, _ABOVE_ANY_ID, _ABOVE_ANY_ID)
    position = bisect_right(starts, upper_bound, key=_by_order)
    if position:
        return starts[position - 1]
    own_start_order = (ns, True, stream, index + 1) if is_relay else None
    return next((start for start in starts[:2] if start.order != own_start_order), None)
