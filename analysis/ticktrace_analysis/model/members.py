"""Finds the training of each stream that is no trainer: a loader, a launcher, a capture, a host."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator

from ticktrace_analysis.model import trainings
from ticktrace_analysis.model.trainings import Training
from ticktrace_schemas.status import StreamStatus

_MAX_NEIGHBOURS = 8  # how many of the trainings that start before a stream are compared for it
# A loader may record its first event just after its trainer has died.
_MAX_ORPHAN_DELAY_NS = 10**9


def add(known: list[Training], streams: list[StreamStatus]) -> list[Training]:
    """Adds each stream to its training, and gives new trainings for those that have none.

    Such a training has not reached its first step, or counts no steps.
    """
    if not streams:
        return []
    by_key: dict[Hashable, list[Training]] = defaultdict(list)
    for training in sorted(known, key=lambda training: training.start_ns):
        for key in {key for trainer in training.streams for key in _keys_of_trainer(trainer)}:
            by_key[key].append(training)
    ownerless = defaultdict(list)
    for stream in streams:
        owner = _find_owner(Training.of(stream), by_key)
        if owner:
            owner.streams.append(stream)
        else:
            ownerless[_launch(stream)].append(Training.of(stream))
    return trainings.join(Training.joining(parts) for parts in ownerless.values())


def _launch(stream: StreamStatus) -> Hashable:
    return stream.attempt, stream.launch, stream.run


def _keys_of_trainer(trainer: StreamStatus) -> Iterator[Hashable]:
    yield "process", trainer.host, trainer.pod, trainer.pid, trainer.run, trainer.launch
    yield "child of", trainer.host, trainer.pod, trainer.parent_pid, trainer.run, trainer.launch
    yield from _shared_keys(trainer)


def _keys_of_member(stream: StreamStatus) -> Iterator[Hashable]:
    """The keys to look up, the surest first: a trainer's process, child, parent or sibling."""
    for kind in ("process", "child of"):
        for pid in (stream.pid, stream.parent_pid):
            if pid:
                yield kind, stream.host, stream.pod, pid, stream.run, stream.launch
    yield from _shared_keys(stream)


def _shared_keys(stream: StreamStatus) -> Iterator[Hashable]:
    yield "rank", _launch(stream), stream.host, stream.rank
    yield "host", _launch(stream), stream.host
    yield "name", _launch(stream)
    if stream.launch or stream.rendezvous:
        yield "launch", stream.launch, stream.rendezvous


def _find_owner(member: Training, by_key: dict[Hashable, list[Training]]) -> Training | None:
    """A training that ran at the same time, or else the nearest in time of the same launch."""
    nearest = None
    for key in _keys_of_member(member.first):
        candidates = by_key.get(key)
        if not candidates:
            continue
        after = bisect_right(candidates, member.start_ns, key=lambda training: training.start_ns)
        neighbours = candidates[max(after - _MAX_NEIGHBOURS, 0) : after + 1]
        best = min(neighbours, key=lambda training: _distance(member, training))
        if best.overlaps(member):
            return best
        nearest = nearest or best
    # One that failed while nothing trained is a try of its own, which a restart must not hide.
    has_failed = member.first.role == "worker" and member.first.has_died
    if not nearest or member.first.attempt != nearest.first.attempt:
        return None
    is_orphan = 0 < member.start_ns - nearest.end_ns < _MAX_ORPHAN_DELAY_NS
    return nearest if is_orphan or not has_failed else None


def _distance(member: Training, training: Training) -> tuple[int, int]:
    """The time between them, and then how far its start is from the training's time."""
    between_ns = max(training.start_ns - member.end_ns, member.start_ns - training.end_ns, 0)
    before_ns = max(training.start_ns - member.start_ns, member.start_ns - training.end_ns, 0)
    return between_ns, before_ns
