"""Spreads a thread's spans over lanes in which they nest. Perfetto drops a slice that does not."""

import heapq

_LANES_TRIED = 8


class Lanes:
    """Takes spans in order of start, the longer first. Lane 0 is the thread's own track."""

    def __init__(self) -> None:
        self._open: list[list[int]] = [[]]  # for each lane, the ends of its open spans
        self._free_at: list[tuple[int, int]] = []  # (when, lane) for the lanes beside lane 0
        self._free: list[int] = []
        self._last = 0

    def place(self, start: int, end: int, aside: bool) -> int:
        if not aside and self._push(0, start, end):
            return 0
        while self._free_at and self._free_at[0][0] <= start:
            heapq.heappush(self._free, heapq.heappop(self._free_at)[1])
        # Trying every lane would be quadratic with thousands of concurrent tasks.
        for lane in (self._last, *range(1, min(len(self._open), _LANES_TRIED))):
            if lane and self._covers(lane, start) and self._push(lane, start, end):
                self._last = lane
                return lane
        if not self._free:
            self._free.append(len(self._open))
            self._open.append([])
        self._last = lane = heapq.heappop(self._free)
        self._open[lane] = [end]
        heapq.heappush(self._free_at, (end, lane))
        return lane

    def around(self, ns: int) -> int | None:
        """A lane with a span that is open at this time."""
        if self._covers(0, ns):
            return 0
        return next((lane for end, lane in self._free_at if end > ns), None)

    def _covers(self, lane: int, ns: int) -> bool:
        ends = self._open[lane]
        while ends and ends[-1] <= ns:
            ends.pop()
        return bool(ends)

    def _push(self, lane: int, start: int, end: int) -> bool:
        if self._covers(lane, start) and self._open[lane][-1] < end:
            return False
        self._open[lane].append(end)
        return True
