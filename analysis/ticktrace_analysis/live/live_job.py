"""Diagnoses one job's attempts as their batches come off the log."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ticktrace_analysis import restarts
from ticktrace_analysis.findings import Failure, RenderedFinding
from ticktrace_analysis.live.live_attempt import STALLED_SECONDS, LiveAttempt
from ticktrace_analysis.model.attempts import Attempt, attempts
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.spans import Part, classify
from ticktrace_schemas import rows, status
from ticktrace_schemas.batch import Batch, concat
from ticktrace_schemas.rows import Array, Flag, Kind, Role
from ticktrace_schemas.status import Status

MAX_ATTEMPTS = 256  # of one job, that are watched while they run
_LOSS_SECONDS = 300
_FORGET_SECONDS, _FORGET_EVERY_SECONDS = 600, 30
_BYTES_AT_ONCE = 32 << 20

ToTable = Callable[[Batch, Array], pa.Table]


class LiveJob:
    """All attempts of one job name. Times are seconds on the clock of whoever reads the log."""

    def __init__(self, to_table: ToTable) -> None:
        self.unwatched = 0  # running attempts beyond MAX_ATTEMPTS
        self._to_table = to_table
        self._streams: dict[str, Status] = {}
        self._dropped_at: dict[str, float] = {}
        self._known_since_ns: dict[str, int] = {}  # by stream, until an attempt has its events
        self._attempts: list[Attempt] = []
        self._needs_grouping = False
        self._forgotten_names: set[str] = set()
        self._forget_at = 0.0
        self._watched: dict[str, LiveAttempt] = {}  # by name
        self._owners: dict[int, int] = {}  # by stream id: the place of its attempt
        self._unread: list[tuple[Batch, int]] = []
        self._unread_bytes = 0

    def take(self, batch: Batch, new: Array, now: float) -> None:
        """`new` has the positions of the events that have not come before.

        The batch is read with the others at the next look, when most of their reports are outdated.
        """
        streams, new = batch.streams, _telling(batch, new)
        is_live = (streams["role"] != Role.CAPTURE) & (streams["imported"] == 0)
        if not is_live.any():
            return
        events = batch.events
        firsts = (events["index"] == 0) & (events["kind"] < Kind.FLOW)
        whole = np.r_[batch.stream_rows()[firsts], np.flatnonzero(streams["events"] == 0)]
        for stream_id in streams["id"][whole[is_live[whole]]].tolist():
            self._known_since_ns[f"{stream_id:016x}"] = 0
        new = new if is_live.all() else new[batch.for_each_event(is_live)[new]]
        batch = batch.select(new, np.flatnonzero(is_live))
        self._unread.append((batch, round(now * 1e9)))
        self._unread_bytes += batch.size()
        if self._unread_bytes >= _BYTES_AT_ONCE:
            self._read(now)

    def diagnose(self, now: float) -> Iterator[tuple[JobModel, list[RenderedFinding]]]:
        """The findings that hold, of each attempt that runs or that no later one has replaced."""
        if now >= self._forget_at:
            self._forget_at = now + _FORGET_EVERY_SECONDS
            self._forget(now)
        self._read(now)
        for launch in self._launches():
            failures = self._failures(launch, now)
            told = {failure.attempt for failure in failures}
            for attempt in launch:
                if not (live := self._watched.get(attempt.name)):
                    continue
                own = failures if attempt is launch[-1] else []
                if self._is_current(attempt, launch) or _is_running(attempt, now):
                    yield live.diagnose(attempt, now, self._lost(attempt, now), own)
                elif attempt.name not in told and _is_lasting_death(attempt, now):
                    job, findings = live.diagnose(attempt, now, {}, own)
                    yield job, [each for each in findings if each.kind in ("dead", "restart")]

    def _is_current(self, attempt: Attempt, launch: list[Attempt]) -> bool:
        """Whether it is the newest of its launch, and none has started since it was last seen."""
        latest = self._attempts[-1]
        return attempt is latest or (attempt is launch[-1] and attempt.seen_ns >= latest.started_ns)

    def _read(self, now: float) -> None:
        unread, self._unread, self._unread_bytes = self._unread, [], 0
        batches = [batch for batch, _ in unread]
        for report in status.latest(batches, [time_ns for _, time_ns in unread]):
            self._hear(report)
        if self._needs_grouping:
            self._group()
            self._watch(now)
        else:
            self._attempts = [
                replace(attempt, streams=[self._streams[each.stream] for each in attempt.streams])
                for attempt in self._attempts
            ]
            if len(self._watched) < len(self._attempts):
                self._watch(now)
        if batches:
            self._deal_out(concat(batches))

    def _hear(self, report: Status) -> None:
        known = self._streams.get(report.stream)
        if not known:
            self._known_since_ns.setdefault(report.stream, report.seen_ns)
        if report.dropped > (known.dropped if known else 0):
            self._dropped_at[report.stream] = report.logged_ns / 1e9
        if not known or (known.role, known.state) != (report.role, report.state):
            self._needs_grouping = True
        status.merge(self._streams, (report,))
        # A repeat of its last report still shows that its host is there.
        if (latest := self._streams[report.stream]).logged_ns < report.logged_ns:
            self._streams[report.stream] = replace(latest, logged_ns=report.logged_ns)

    def _group(self) -> None:
        found = self._attempts = attempts(self._streams.values(), self._forgotten_names)
        self._owners = {int(s.stream, 16): at for at, a in enumerate(found) for s in a.streams}
        # The next heartbeats may show that parts which lack ranks have run at the same time.
        partial = [a for a in found if a.state == "running" and a.ranks < a.world_size]
        self._needs_grouping = len(partial) > 1

    def _watch(self, now: float) -> None:
        """Each attempt keeps what is known of it, and those that run get the room that is left."""
        owners = {key: live for live in self._watched.values() for key in live.processes}
        self._watched, waiting = {}, []
        for attempt in self._attempts:
            ids = {stream.stream for stream in attempt.streams}
            known = {owners[key] for key in ids if key in owners}
            if own := [live for live in known if live.processes <= ids]:
                self._watched[attempt.name] = max(own, key=lambda live: len(live.processes))
            else:
                waiting.append(attempt)
        running = {attempt.name for attempt in self._attempts if _is_running(attempt, now)}
        room = MAX_ATTEMPTS - len(running & self._watched.keys())
        for attempt in waiting:
            if attempt.name not in running or room > 0:
                room -= attempt.name in running
                self._watched[attempt.name] = LiveAttempt()
        self.unwatched = len(running - self._watched.keys())
        for attempt in self._attempts:
            if live := self._watched.get(attempt.name):
                live.follow(attempt, self._known_since_ns)
        self._known_since_ns = {
            key: ns
            for key, ns in self._known_since_ns.items()
            if key not in self._streams or self._streams[key].role != "trainer"
        }

    def _deal_out(self, batch: Batch) -> None:
        """Gives each attempt that is watched its events."""
        owners = np.array([self._owners.get(key, -1) for key in batch.streams["id"].tolist()])
        positions = np.flatnonzero(batch.events["kind"] != Kind.OPEN)
        table = self._to_table(batch, positions)
        for number, at in rows.groups(batch.for_each_event(owners)[positions]).items():
            if number >= 0 and (live := self._watched.get(self._attempts[number].name)):
                live.add(table if len(at) == len(table) else table.take(at))

    def _launches(self) -> list[list[Attempt]]:
        """In the order of their newest attempts."""
        launches: dict[str, list[Attempt]] = {}
        for attempt in self._attempts:
            launches[attempt.launch] = [*launches.pop(attempt.launch, []), attempt]
        return list(launches.values())

    def _failures(self, launch: list[Attempt], now: float) -> list[Failure]:
        suspects = restarts.suspects(launch, round(now * 1e9))
        watched = (each for each in suspects if each.attempt.name in self._watched)
        found = (self._watched[each.attempt.name].failure(each, now) for each in watched)
        return [failure for failure in found if failure]

    def _lost(self, attempt: Attempt, now: float) -> dict[str, tuple[int, int]]:
        dropped_at = self._dropped_at
        lately = (s for s in attempt.streams if s.stream in dropped_at) if dropped_at else ()
        return {
            stream.stream: (stream.dropped, 0)
            for stream in lately
            if now - dropped_at[stream.stream] < _LOSS_SECONDS
        }

    def _forget(self, now: float) -> None:
        """Lets go of what has long been silent, but for the failures of a launch that goes on."""
        before_ns = (now - _FORGET_SECONDS) * 1e9
        gone: list[Status] = []
        for launch in self._launches():
            heard = {a.name for a in launch if a.heard_ns >= before_ns}
            kept = heard | {failure.attempt for failure in self._failures(launch, now) if heard}
            for attempt in launch:
                old = [stream for stream in attempt.streams if stream.logged_ns < before_ns]
                if attempt.name in kept:
                    processes = {stream.stream for stream in attempt.processes} if old else ()
                    gone += [stream for stream in old if stream.stream not in processes]
                else:
                    gone += old
                    self._forgotten_names |= {attempt.name, *attempt.aliases}
        for stream in gone:
            del self._streams[stream.stream]
            self._dropped_at.pop(stream.stream, None)
            self._known_since_ns.pop(stream.stream, None)
            self._needs_grouping = True


def _is_running(attempt: Attempt, now: float) -> bool:
    return attempt.state == "running" and now - attempt.heard_ns / 1e9 < STALLED_SECONDS


def _is_lasting_death(attempt: Attempt, now: float) -> bool:
    """The next task of a scheduler's array does not put right the one that died before it."""
    last = max(attempt.processes, key=lambda stream: stream.logged_ns)
    is_recent = now - last.logged_ns / 1e9 < _FORGET_SECONDS
    return attempt.state in ("dead", "failed") and bool(last.launch) and is_recent


def _telling(batch: Batch, new: Array) -> Array:
    """The new events that the rules can use, and the open spans.

    Most spans are no part of a step and only show progress, for which a thread's last is enough.
    """
    events, texts = batch.events, batch.strings
    is_kept = np.zeros(len(events), bool)
    is_kept[new] = True
    is_kept = (is_kept & (events["kind"] <= Kind.PROBE)) | (events["kind"] == Kind.OPEN)
    is_plain = is_kept & (events["kind"] == Kind.SPAN) & (events["flags"] & Flag.UNFINISHED == 0)
    at = np.flatnonzero(is_plain & (events["index"] > 0))
    pairs = pa.array(events["category"][at].astype(np.int64) << 32 | events["name"][at])
    coded = pairs.dictionary_encode()
    parts = [
        classify(texts[p >> 32], texts[p & 0xFFFFFFFF])[0] for p in coded.dictionary.to_pylist()
    ]
    at = at[np.array(parts, np.uint8)[np.asarray(coded.indices)] == Part.NONE]
    is_kept[at[:-1][np.diff(events["thread"][at]) == 0]] = False
    return np.flatnonzero(is_kept)
