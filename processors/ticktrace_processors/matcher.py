"""The pairing rule, on one partition's halves. Time here is the log's, in milliseconds."""

from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from ticktrace_schemas.batch import Batch

_order = attrgetter("order")
_LAST = 1 << 64


@dataclass(slots=True, eq=False)
class Half:
    key: tuple[str, ...]
    is_end: bool
    # (ns, relay, stream, index): a total order, so that arrival order never decides.
    # A relay is an end and a start at the same instant, with consecutive indexes.
    order: tuple[int, bool, int, int]
    source: Batch
    row: int
    repeat: bool = False
    settled: bool = False  # a start that has been used, or an end that has had its verdict


@dataclass(slots=True)
class _Key:
    starts: list[Half] = field(default_factory=list)
    ends: dict[Half, None] = field(default_factory=dict)  # those without a verdict


class Matcher:
    """An end gets its verdict one grace period after it and a start of its key are both here."""

    def __init__(self, grace_ms: int, unpaired: Counter[str]) -> None:
        self.pairs: list[tuple[Half, Half]] = []  # (start, end), for the caller to take
        self._grace_ms, self._unpaired = grace_ms, unpaired
        self._keys: dict[tuple[str, ...], _Key] = {}
        self._due: deque[tuple[int, Half]] = deque()

    def next_due_ms(self) -> int | None:
        while self._due and self._due[0][1].settled:
            self._due.popleft()
        return self._due[0][0] if self._due else None

    def add(self, half: Half, now_ms: int) -> None:
        key = self._keys.get(half.key) or self._keys.setdefault(half.key, _Key())
        if half.is_end:
            key.ends[half] = None
            if key.starts:
                self._due.append((now_ms + self._grace_ms, half))
            return
        at = bisect_left(key.starts, half.order, key=_order)
        if at < len(key.starts) and key.starts[at].order == half.order:  # delivered twice
            half.settled, key.starts[at].settled = key.starts[at].settled, True
            key.starts[at] = half
            return
        key.starts.insert(at, half)
        # Ends were waiting if there was no start, or only a relay's own.
        if len(key.starts) <= 2:
            waiting = (end for end in key.ends if len(key.starts) == 1 or end.order[1])
            self._due.extend((now_ms + self._grace_ms, end) for end in waiting)

    def advance(self, now_ms: int) -> None:
        while self._due and self._due[0][0] <= now_ms:
            self._decide(self._due.popleft()[1])

    def skip_grace(self, wanted: Callable[[Half], bool]) -> None:
        for _, end in self._due:
            if wanted(end):
                self._decide(end)

    def release(self, halves: Iterable[Half]) -> None:
        """Lets go of halves, after giving a verdict to each end that depends on one of them."""
        for half in halves:
            if half.is_end:
                self._decide(half)
            elif key := self._keys.get(half.key):
                at = bisect_left(key.starts, half.order, key=_order)
                if at < len(key.starts) and key.starts[at] is half:
                    for end in [end for end in key.ends if _best(key.starts, end) is half]:
                        self._decide(end)
                    del key.starts[at]
            # What became of a half that is read again is not known: its partner may be gone.
            if not half.settled and not half.repeat:
                self._unpaired["end" if half.is_end else "start"] += 1
            half.settled = True
            if key := self._keys.get(half.key):
                key.ends.pop(half, None)
                if not key.starts and not key.ends:
                    del self._keys[half.key]

    def _decide(self, end: Half) -> None:
        if end.settled:
            return
        key = self._keys[end.key]
        if start := _best(key.starts, end):
            start.settled = end.settled = True
            del key.ends[end]
            self.pairs.append((start, end))


def _best(starts: list[Half], end: Half) -> Half | None:
    """The latest start at or before the end; failing that, the earliest after it."""
    ns, relay, stream, index = end.order
    at = bisect_right(starts, end.order if relay else (ns, True, _LAST, _LAST), key=_order)
    if at:
        return starts[at - 1]
    own = (ns, True, stream, index + 1) if relay else None
    return next((start for start in starts[:2] if start.order != own), None)
