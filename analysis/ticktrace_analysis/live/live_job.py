"""Diagnoses one job's attempts as their summaries come off the log."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import repeat

import numpy as np
import pyarrow as pa

from ticktrace_analysis import restarts
from ticktrace_analysis.findings import Failure
from ticktrace_analysis.live.live_attempt import STALLED_SECONDS, LiveAttempt, LiveDiagnosis
from ticktrace_analysis.model.attempts import Attempt, attempts
from ticktrace_schemas import status
from ticktrace_schemas.batch import Batch, concat
from ticktrace_schemas.rows import Array, positions_by_key
from ticktrace_schemas.status import StreamStatus
from ticktrace_schemas.steps import Steps
from ticktrace_schemas.summary import Summary, Tally

MAX_ATTEMPTS = 256  # of one job, that are watched while they run
_DROP_REPORTED_SECONDS = 300
_FORGET_AFTER_SECONDS = 600
_FORGET_EVERY_SECONDS = 30
_MAX_UNREAD_BYTES = 256 << 20
_NEAR_SECONDS = 3
_LASTING_KINDS = ("dead", "hang", "restart")

# Gives the events at some positions of a batch as rows of the store's table.
ToTable = Callable[[Batch, Array], pa.Table]


class LiveJob:
    """All attempts of one job name. Times are seconds on the clock of whoever reads the log."""

    def __init__(self, to_table: ToTable) -> None:
        self.unwatched = 0  # running attempts beyond MAX_ATTEMPTS
        self._to_table = to_table
        self._unread: list[tuple[Summary, int]] = []  # each with the ns at which it was heard
        self._unread_bytes = 0

        # By stream.
        self._streams: dict[str, StreamStatus] = {}
        self._dropped_at: dict[str, float] = {}
        self._known_since_ns: dict[str, int] = {}  # until an attempt has its events
        self._attempt_indexes: dict[int, int] = {}  # by its id as a number

        self._attempts: list[Attempt] = []
        self._watched: dict[str, LiveAttempt] = {}  # by name
        self._needs_grouping = False
        self._forgotten_names: set[str] = set()
        self._forget_at = 0.0
        self._stepped_at = 0.0

    def take(self, summary: Summary, now: float) -> None:
        """Takes a summary without its repeats.

        It is read with the others at the next look, when most of their heartbeats are outdated.
        """
        runs = summary.tally.runs
        from_start = runs["stream"][(runs["first_index"] == 0) & (runs["is_flow"] == 0)].tolist()
        if summary.heartbeats:
            streams = summary.heartbeats.streams
            from_start += streams["id"][streams["events"] == 0].tolist()
        for stream_id in from_start:
            self._known_since_ns[f"{stream_id:016x}"] = 0
        if len(summary.steps):
            self._stepped_at = now
        summary = replace(summary, tally=Tally())
        self._unread.append((summary, round(now * 1e9)))
        self._unread_bytes += summary.size_bytes()
        if self._unread_bytes >= _MAX_UNREAD_BYTES:
            self._read(now)

    def diagnose(self, now: float) -> Iterator[LiveDiagnosis]:
        """Diagnoses each attempt that runs, or that no later one has replaced."""
        if now >= self._forget_at:
            self._forget_at = now + _FORGET_EVERY_SECONDS
            self._forget(now)
        self._read(now)
        for launch in self._launches():
            yield from self._diagnose_launch(launch, now)

    def is_near_hang(self, now: float) -> bool:
        """Whether steps have stopped for about as long as makes a hang, which is urgent news."""
        limits_ns = [each.hang_limit_ns for each in self._watched.values()]
        idle_seconds = now - self._stepped_at
        return any(-_NEAR_SECONDS < idle_seconds - ns / 1e9 < 3 * _NEAR_SECONDS for ns in limits_ns)

    def stream_ids(self) -> Collection[str]:
        """The streams that it has heard of, and not yet forgotten."""
        return self._streams.keys()

    def take_error_counts(self) -> Counter[str]:
        """How many exceptions each rule and source of evidence has raised since the last call."""
        counts = Counter[str]()
        for live in self._watched.values():
            counts.update(live.errors.take_counts())
        return counts

    def _diagnose_launch(self, launch: list[Attempt], now: float) -> Iterator[LiveDiagnosis]:
        failures = self._failures(launch, now)
        reported_as_restart = {failure.attempt for failure in failures}
        for attempt in launch:
            live = self._watched.get(attempt.name)
            if not live:
                continue
            earlier = failures if attempt is launch[-1] else []
            if self._is_current(attempt, launch) or _is_running(attempt, now):
                yield live.diagnose(attempt, now, self._recent_drops(attempt, now), earlier)
            elif attempt.name not in reported_as_restart and _is_lasting_death(attempt, now):
                job, findings, _ = live.diagnose(attempt, now, {}, earlier)
                lasting = [finding for finding in findings if finding.kind in _LASTING_KINDS]
                yield LiveDiagnosis(job, lasting)

    def _is_current(self, attempt: Attempt, launch: list[Attempt]) -> bool:
        """Whether it is the newest of its launch, and none has started since it was last seen."""
        latest = self._attempts[-1]
        return attempt is latest or (attempt is launch[-1] and attempt.seen_ns >= latest.started_ns)

    def _read(self, now: float) -> None:
        """Reads the summaries that wait: first their heartbeats, and then the rest."""
        unread, self._unread = self._unread, []
        self._unread_bytes = 0
        batches = [summary.heartbeats for summary, _ in unread if summary.heartbeats]
        received_ns = [time_ns for summary, time_ns in unread if summary.heartbeats]
        for heartbeat in status.latest_reports(batches, received_ns):
            if heartbeat.role != "capture" and not heartbeat.imported:
                self._note_heartbeat(heartbeat)
        if self._needs_grouping:
            self._group()
            self._watch(now)
        else:
            self._attempts = [self._with_last_heartbeats(attempt) for attempt in self._attempts]
            if len(self._watched) < len(self._attempts):
                self._watch(now)
        self._hand_out([summary for summary, _ in unread])

    def _with_last_heartbeats(self, attempt: Attempt) -> Attempt:
        return replace(attempt, streams=[self._streams[each.stream] for each in attempt.streams])

    def _note_heartbeat(self, heartbeat: StreamStatus) -> None:
        stream = heartbeat.stream
        previous = self._streams.get(stream)
        if not previous:
            self._known_since_ns.setdefault(stream, heartbeat.seen_ns)
        if heartbeat.dropped > (previous.dropped if previous else 0):
            self._dropped_at[stream] = heartbeat.logged_ns / 1e9
        if not previous or (previous.role, previous.state) != (heartbeat.role, heartbeat.state):
            self._needs_grouping = True
        status.merge_reports(self._streams, (heartbeat,))
        # A repeat of its last heartbeat still shows that its host is there.
        if self._streams[stream].logged_ns < heartbeat.logged_ns:
            self._streams[stream] = replace(self._streams[stream], logged_ns=heartbeat.logged_ns)

    def _group(self) -> None:
        """Decides anew which streams are which attempt."""
        self._attempts = attempts(self._streams.values(), self._forgotten_names)
        self._attempt_indexes = {
            int(stream.stream, 16): index
            for index, attempt in enumerate(self._attempts)
            for stream in attempt.streams
        }
        # The next heartbeats may show that parts which lack ranks have run at the same time.
        running = (attempt for attempt in self._attempts if attempt.state == "running")
        self._needs_grouping = sum(attempt.ranks < attempt.world_size for attempt in running) > 1

    def _watch(self, now: float) -> None:
        """Gives each attempt its history, or a new one as far as there is room."""
        self._watched = self._histories_by_name()
        running = {attempt.name for attempt in self._attempts if _is_running(attempt, now)}
        room = MAX_ATTEMPTS - len(running & self._watched.keys())
        for attempt in self._attempts:
            if attempt.name not in self._watched:
                if attempt.name in running:
                    if room <= 0:
                        continue
                    room -= 1
                self._watched[attempt.name] = LiveAttempt()
            self._watched[attempt.name].follow(attempt, self._known_since_ns)
        self.unwatched = len(running - self._watched.keys())
        self._known_since_ns = {
            stream: since_ns
            for stream, since_ns in self._known_since_ns.items()
            if stream not in self._streams or self._streams[stream].role != "trainer"
        }

    def _histories_by_name(self) -> dict[str, LiveAttempt]:
        """After regrouping, each attempt keeps the largest history that has only its streams."""
        by_stream = {stream: live for live in self._watched.values() for stream in live.processes}
        by_name = {}
        for attempt in self._attempts:
            streams = {stream.stream for stream in attempt.streams}
            touched = {by_stream[stream] for stream in streams if stream in by_stream}
            contained = [live for live in touched if live.processes <= streams]
            if contained:
                by_name[attempt.name] = max(contained, key=lambda live: len(live.processes))
        return by_name

    def _hand_out(self, summaries: list[Summary]) -> None:
        """Gives each attempt that is watched its steps, and then its events."""
        steps = Steps.join([summary.steps for summary in summaries])
        for live, own in self._by_attempt(steps.rows["stream"]):
            live.add_steps(steps if len(own) == len(steps) else steps.take(own))
        for live, rows, _ in self._events([each.evidence for each in summaries if each.evidence]):
            live.add_evidence(rows)
        last_spans = [each.last_spans for each in summaries if each.last_spans]
        for live, rows, batch in self._events(last_spans):
            live.add_last_spans(rows, batch)

    def _events(self, batches: list[Batch]) -> Iterator[tuple[LiveAttempt, pa.Table, Batch]]:
        """Each attempt that is watched, with its events among these as rows and as a batch."""
        if batches:
            batch = concat(batches)
            for live, own in self._by_attempt(batch.per_event(batch.streams["id"])):
                yield (
                    live,
                    self._to_table(batch, own),
                    replace(batch, events=batch.events.take(own)),
                )

    def _by_attempt(self, stream_ids: Array) -> Iterator[tuple[LiveAttempt, Array]]:
        """Each attempt that is watched, with the positions of its streams among these."""
        ids, id_index = np.unique(stream_ids, return_inverse=True)
        indexes = np.fromiter(
            map(self._attempt_indexes.get, ids.tolist(), repeat(-1)), int, len(ids)
        )
        for index, own in positions_by_key(indexes.take(id_index)).items():
            live = self._watched.get(self._attempts[index].name) if index >= 0 else None
            if live:
                yield live, own

    def _launches(self) -> list[list[Attempt]]:
        """The attempts of each launch, in the order of the launches' newest attempts."""
        launches: dict[str, list[Attempt]] = {}
        for attempt in self._attempts:
            launches[attempt.launch] = [*launches.pop(attempt.launch, []), attempt]
        return list(launches.values())

    def _failures(self, launch: list[Attempt], now: float) -> list[Failure]:
        failures = []
        for suspect in restarts.suspects(launch, round(now * 1e9)):
            live = self._watched.get(suspect.attempt.name)
            failure = live.failure(suspect, now) if live else None
            if failure:
                failures.append(failure)
        return failures

    def _recent_drops(self, attempt: Attempt, now: float) -> dict[str, tuple[int, int]]:
        """The lost events of the streams that have dropped some in the last minutes."""
        if not self._dropped_at:
            return {}
        return {
            stream.stream: (stream.dropped, 0)
            for stream in attempt.streams
            if stream.stream in self._dropped_at
            if now - self._dropped_at[stream.stream] < _DROP_REPORTED_SECONDS
        }

    def _forget(self, now: float) -> None:
        """Lets go of what has long been silent, but for the failures of a launch that goes on."""
        before_ns = (now - _FORGET_AFTER_SECONDS) * 1e9
        forgotten: list[StreamStatus] = []
        for launch in self._launches():
            kept = {attempt.name for attempt in launch if attempt.received_ns >= before_ns}
            failures = self._failures(launch, now)
            if kept:
                kept |= {failure.attempt for failure in failures}
            for attempt in launch:
                silent = [stream for stream in attempt.streams if stream.logged_ns < before_ns]
                if attempt.name not in kept:
                    forgotten += silent
                    self._forgotten_names |= {attempt.name, *attempt.aliases}
                elif silent:
                    processes = {stream.stream for stream in attempt.processes}
                    forgotten += [stream for stream in silent if stream.stream not in processes]
        for stream in forgotten:
            del self._streams[stream.stream]
            self._dropped_at.pop(stream.stream, None)
            self._known_since_ns.pop(stream.stream, None)
            self._needs_grouping = True


def _is_running(attempt: Attempt, now: float) -> bool:
    return attempt.state == "running" and now - attempt.received_ns / 1e9 < STALLED_SECONDS


def _is_lasting_death(attempt: Attempt, now: float) -> bool:
    """The next task of a scheduler's array does not put right the one that died before it."""
    last = max(attempt.processes, key=lambda stream: stream.logged_ns)
    is_recent = now - last.logged_ns / 1e9 < _FORGET_AFTER_SECONDS
    return attempt.state in ("dead", "failed") and bool(last.launch) and is_recent
