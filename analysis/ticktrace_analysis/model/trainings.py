"""Decides which processes trained together.

Variables only hint at that. So processes are joined by one hint after another, the surest first,
and never against what the streams show: a training has each rank once, and its ranks run at the
same time.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product, starmap
from operator import attrgetter

from ticktrace_schemas.status import StreamStatus

_SECOND_NS = 10**9
_REPORT_LAG_NS = 5 * _SECOND_NS  # A running process lives on after its last heartbeat.
_MIN_GAP_NS = _SECOND_NS  # Starts that are closer do not tell trainings apart.
_SIBLING_GAP_NS = 16 * _SECOND_NS  # Sharing a parent counts only for starts this close.
_MAX_GAP_NS = 1024 * _SECOND_NS
_IN_TURN_NS = 60 * _SECOND_NS  # Very short ranks may miss each other by this much.
_LOOPBACK = "localhost:"

_by_start = attrgetter("start_ns")


@dataclass(eq=False, slots=True)
class Training:
    """Processes that belong together, as far as is known. Times are on their hosts' clocks."""

    streams: list[StreamStatus]
    ranks: set[int]
    world_size: int  # 0 if it is not known
    start_ns: int
    end_ns: int
    is_guess: bool = False  # Some of them may belong to another training.

    @classmethod
    def of(cls, stream: StreamStatus) -> "Training":
        """The training that has this one process."""
        # A launcher's count of pods or tasks is no world size for a rank beyond it.
        world_size = stream.world_size if stream.rank < stream.world_size else 0
        return cls([stream], {stream.rank}, world_size, stream.started_ns, _end_ns(stream))

    @classmethod
    def joining(cls, parts: list["Training"]) -> "Training":
        """The training that has the processes of all these parts."""
        return cls(
            [stream for part in parts for stream in part.streams],
            {rank for part in parts for rank in part.ranks},
            max(part.world_size for part in parts),
            min(part.start_ns for part in parts),
            max(part.end_ns for part in parts),
            any(part.is_guess for part in parts),
        )

    @property
    def first(self) -> StreamStatus:
        """The stream whose hints stand for those of all."""
        return self.streams[0]

    @property
    def is_complete(self) -> bool:
        """Whether it has every rank of its world."""
        return 0 < self.world_size <= len(self.ranks)

    def overlaps(self, other: "Training") -> bool:
        """Whether the two ran at the same time."""
        return self.start_ns <= other.end_ns and other.start_ns <= self.end_ns


def _end_ns(stream: StreamStatus) -> int:
    """The last moment at which a process may have been alive."""
    return max(stream.seen_ns, stream.started_ns) + (0 if stream.has_ended else _REPORT_LAG_NS)


def join(parts: Iterable[Training]) -> list[Training]:
    """Joins single processes, or other parts of trainings, into whole trainings."""
    joined = []
    for siblings in _concurrent(parts, _parent):
        for together in _cut(siblings, _SIBLING_GAP_NS):
            joined += _by_start_time(together, _SIBLING_GAP_NS, if_unclear=_guess)
    joined = _join_by(joined, _run)
    joined = _join_by(joined, _scheduler_step)
    joined = _join_by(joined, _launch)
    joined = _join_overlapping(joined)
    return _join_in_order(joined)


# The hints. Parts that get the same key may be joined, and None is no key.


def _launch(part: Training) -> Hashable:
    stream = part.first
    host = stream.host if stream.rendezvous.startswith(_LOOPBACK) else ""
    return stream.launch, stream.rendezvous, host, part.world_size


def _scheduler_step(part: Training) -> Hashable:
    return (_launch(part), part.first.scheduler_step) if part.first.scheduler_step else None


def _run(part: Training) -> Hashable:
    return (_launch(part), part.first.scheduler_step, part.first.run) if part.first.run else None


def _parent(part: Training) -> Hashable:
    """The parent process. For a stream that was stored without hints, it is only the host."""
    stream = part.first
    parent = stream.host, stream.pod, stream.parent_pid
    return _launch(part), stream.scheduler_step, stream.run, stream.attempt, parent


def _join_by(parts: list[Training], hint: Callable[[Training], Hashable]) -> list[Training]:
    """Joins the incomplete parts that share this hint, wherever that is beyond doubt."""
    joined = []
    open_parts = []
    for part in parts:
        if part.is_complete or hint(part) is None:
            joined.append(part)
        else:
            open_parts.append(part)
    for concurrent in _concurrent(open_parts, hint):
        joined += _by_start_time(concurrent, _MAX_GAP_NS, if_unclear=list)
    return joined


def _concurrent(
    parts: Iterable[Training], hint: Callable[[Training], Hashable]
) -> Iterator[list[Training]]:
    """The sets that share this hint, each without a moment in which none of it runs."""
    by_hint = defaultdict(list)
    for part in sorted(parts, key=_by_start):
        by_hint[hint(part)].append(part)
    for with_same_hint in by_hint.values():
        together: list[Training] = []
        last_end_ns = with_same_hint[0].end_ns
        for part in with_same_hint:
            if part.start_ns > last_end_ns:
                yield together
                together = []
            together.append(part)
            last_end_ns = max(last_end_ns, part.end_ns)
        yield together


def _cut(parts: list[Training], gap_ns: int) -> Iterator[list[Training]]:
    """Cuts parts that are in order wherever the next starts this much later."""
    first = 0
    for index in range(1, len(parts)):
        if parts[index].start_ns - parts[index - 1].start_ns >= gap_ns:
            yield parts[first:index]
            first = index
    yield parts[first:]


def _by_start_time(
    parts: list[Training], gap_ns: int, if_unclear: Callable[[list[Training]], list[Training]]
) -> list[Training]:
    """Where a rank is there twice, joins those that start close together and far from the rest."""
    if _has_distinct_ranks(parts):
        return [Training.joining(parts)] if len(parts) > 1 else parts
    joined = []
    rest = [parts]
    while rest and gap_ns >= _MIN_GAP_NS:
        pieces = [piece for unclear in rest for piece in _cut(unclear, gap_ns)]
        rest = []
        for piece in pieces:
            is_close = piece[-1].start_ns - piece[0].start_ns <= gap_ns / 2
            if is_close and _has_distinct_ranks(piece):
                joined.append(Training.joining(piece))
            else:
                rest.append(piece)
        gap_ns //= 2
    for piece in rest:
        joined += piece if _has_distinct_ranks(piece) else if_unclear(piece)
    return joined


def _has_distinct_ranks(parts: list[Training]) -> bool:
    return len({rank for part in parts for rank in part.ranks}) == sum(len(p.ranks) for p in parts)


@dataclass(eq=False)
class _Draft:
    """A training in the making, with the parts that it has been given so far."""

    whole: Training
    parts: list[Training]


def _assign(
    parts: list[Training], fits: Callable[[Training, Training], bool], is_timed: bool
) -> list[_Draft]:
    """Gives each part, in the order of their starts, to the first training that it fits."""
    drafts: list[_Draft] = []
    candidates: list[_Draft] = []
    for part in sorted(parts, key=_by_start):
        if is_timed:
            candidates = [draft for draft in candidates if draft.whole.end_ns >= part.start_ns]
        taker = next((draft for draft in candidates if fits(draft.whole, part)), None)
        if taker:
            taker.whole = Training.joining([taker.whole, part])
            taker.parts.append(part)
        else:
            drafts.append(_Draft(part, [part]))
            candidates.append(drafts[-1])
    return drafts


def _guess(siblings: list[Training]) -> list[Training]:
    """Joins parts that nothing tells apart: the first of each rank are taken for one training."""
    drafts = _assign(siblings, _may_join, is_timed=True)
    for draft in drafts:
        draft.whole.is_guess = any(
            draft.whole.overlaps(other.whole) for other in drafts if other is not draft
        )
    return [draft.whole for draft in drafts]


def _join_overlapping(parts: list[Training]) -> list[Training]:
    """Joins what runs at the same time, though its hints differ in what does not rule that out."""
    return _with_doubts(_assign(parts, _may_join, is_timed=True))


def _join_in_order(parts: list[Training]) -> list[Training]:
    """Joins the parts that are left over because their hosts' clocks differ."""
    open_parts = [part for part in parts if not part.is_complete]
    if not open_parts or set.intersection(*(part.ranks for part in open_parts)):
        return parts
    merged = _with_doubts(_assign(open_parts, _may_join_untimed, is_timed=False))
    return [part for part in parts if part.is_complete] + merged


def _with_doubts(drafts: list[_Draft]) -> list[Training]:
    """A training is a guess if a part of another could have taken the place of one of its own."""
    open_drafts = [draft for draft in drafts if not draft.parts[0].is_complete]
    merged = [draft for draft in open_drafts if len(draft.parts) > 1]
    for one, other in product(merged, open_drafts):
        if one is not other and any(starmap(_are_rivals, product(one.parts, other.parts))):
            one.whole.is_guess = True
            other.whole.is_guess = True
    return [draft.whole for draft in drafts]


def _are_rivals(one: Training, other: Training) -> bool:
    return one.overlaps(other) and bool(one.ranks & other.ranks) and _hints_agree(one, other)


def _may_join(one: Training, other: Training) -> bool:
    return one.ranks.isdisjoint(other.ranks) and _hints_agree(one, other)


def _may_join_untimed(one: Training, other: Training) -> bool:
    if not _may_join(one, other):
        return False
    ours = one.first
    theirs = other.first
    if {stream.host for stream in one.streams}.isdisjoint(s.host for s in other.streams):
        shares_run = bool(ours.run) and ours.run == theirs.run
        return ours.attempt == theirs.attempt or shares_run or bool(ours.launch or ours.rendezvous)
    is_near = other.start_ns - one.end_ns < _IN_TURN_NS
    return (
        is_near and ours.attempt == theirs.attempt and ours.scheduler_step == theirs.scheduler_step
    )


def _hints_agree(one: Training, other: Training) -> bool:
    """Whether nothing that both know says that they are two trainings."""
    if one.world_size and other.world_size and one.world_size != other.world_size:
        return False
    ours = one.first
    theirs = other.first
    if ours.rendezvous and theirs.rendezvous:
        if not any(stream.rendezvous.startswith(_LOOPBACK) for stream in (ours, theirs)):
            return ours.rendezvous == theirs.rendezvous
        if (ours.rendezvous, ours.host) == (theirs.rendezvous, theirs.host):
            return True
        # The first node may call itself `localhost`, so the ports are all there is to compare.
        if ours.rendezvous.rpartition(":")[2] != theirs.rendezvous.rpartition(":")[2]:
            return False
    return ours.launch == theirs.launch
