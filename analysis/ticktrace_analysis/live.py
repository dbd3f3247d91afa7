"""Diagnoses one job as its batches come off the log."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from ticktrace_analysis.attempts import Attempt, attempts
from ticktrace_analysis.diagnosis import diagnose
from ticktrace_analysis.findings import Finding
from ticktrace_analysis.history import History
from ticktrace_analysis.job import Job, trainers
from ticktrace_analysis.spans import Part, classify
from ticktrace_schemas import status
from ticktrace_schemas.batch import Batch, concat
from ticktrace_schemas.rows import Array, Flag, Kind, Role
from ticktrace_schemas.status import Status

MOST_STEPS, MOST_ATTEMPTS = 300, 4
_LOSS_SECONDS, _FORGET_SECONDS, _STALLED_SECONDS, _DEVICE_LAG_STEPS = 300, 600, 15, 2
_BYTES_AT_ONCE = 32 << 20

ToTable = Callable[[Batch, Array], pa.Table]


class LiveJob:
    """Times are seconds on the clock of whoever reads the log."""

    def __init__(self, to_table: ToTable) -> None:
        self._to_table = to_table
        self._attempts: dict[str, _LiveAttempt] = {}

    def take(self, batch: Batch, new: Array, now: float) -> None:
        """`new` has the positions of the events that have not come before."""
        streams, new = batch.streams, _telling(batch, new)
        is_live = (streams["role"] != Role.CAPTURE) & (streams["imported"] == 0)
        numbers, places = np.unique(streams["attempt"], return_inverse=True)
        names = np.array([batch.strings[number] for number in numbers.tolist()], object)[places]
        for name in set(names[is_live]):
            attempt = self._attempts.pop(name, None) or _LiveAttempt(self._to_table)
            self._attempts[name], ours = attempt, is_live & (names == name)
            own = new if ours.all() else new[batch.for_each_event(ours)[new]]
            attempt.add(batch.select(own, np.flatnonzero(ours)), now)
        self._attempts = dict(list(self._attempts.items())[-MOST_ATTEMPTS:])

    def diagnose(self, now: float) -> Iterator[tuple[Job, list[Finding]]]:
        """The findings that hold, of the latest attempt and of any other that still reports."""
        found = [
            (live, attempt) for live in self._attempts.values() if (attempt := live.latest(now))
        ]
        found.sort(key=lambda pair: pair[1].started_ns)
        for live, attempt in found:
            is_heard = attempt.state == "running" and now - live.heard_at < _STALLED_SECONDS
            if attempt is found[-1][1] or is_heard:
                yield live.diagnose(attempt, now)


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


class _LiveAttempt:
    def __init__(self, to_table: ToTable) -> None:
        self.heard_at, self._to_table = 0.0, to_table
        self._streams: dict[str, Status] = {}
        self._heard_at: dict[str, float] = {}
        self._dropped_at: dict[str, float] = {}
        self._trainers: dict[int, Status] = {}
        self._in_step: dict[int, int] = {}  # by rank: the last that a heartbeat found it in
        self._unread: list[tuple[Batch, float]] = []
        self._unread_bytes = 0
        self._start_anew()

    def _start_anew(self) -> None:
        self._history = History(MOST_STEPS)
        self._stepped: dict[int, tuple[int, float]] = {}  # by rank: its last step, and when
        self._onsets: dict[object, Finding] = {}

    def add(self, batch: Batch, now: float) -> None:
        """It is read with the others at the next look, when most of their reports are outdated."""
        self.heard_at = max(now, self.heard_at)
        self._unread.append((batch, now))
        self._unread_bytes += batch.size()
        if self._unread_bytes >= _BYTES_AT_ONCE:
            self._read()

    def _read(self) -> None:
        unread, self._unread, self._unread_bytes = self._unread, [], 0
        batches, first = [batch for batch, _ in unread], 0
        for place, report in status.latest(batches, with_turns=True):
            history = self._history
            if self._hear(report, unread[place][1]):
                self._start_anew()
                first = place + 1  # This batch mixes two countings of steps.
            elif self._history is not history:
                first = max(first, place)  # Those before it are of the run that has ended.
        if batches[first:]:
            batch = concat(batches[first:])
            rows = self._to_table(batch, np.flatnonzero(batch.events["kind"] != Kind.OPEN))
            self._history.add(rows, {stream.stream for stream in self._trainers.values()})

    def _hear(self, report: Status, now: float) -> bool:
        """True if step numbers have begun again."""
        known, counts_again = self._streams.get(report.stream), False
        self._heard_at[report.stream] = now
        if report.dropped > (known.dropped if known else 0):
            self._dropped_at[report.stream] = now
        if report.role == "trainer":
            counts_again = self._counts_again(report, known)
            self._follow(report, known)
        status.merge(self._streams, (report,))
        return counts_again

    def latest(self, now: float) -> Attempt | None:
        self._read()
        current = {stream.stream for stream in self._trainers.values()}
        for key, heard_at in list(self._heard_at.items()):
            if now - heard_at > _FORGET_SECONDS and key not in current:
                del self._streams[key], self._heard_at[key]
                self._dropped_at.pop(key, None)
        return attempts(self._streams.values())[-1] if self._streams else None

    def diagnose(self, attempt: Attempt, now: float) -> tuple[Job, list[Finding]]:
        self._history.settle(self._complete_below(attempt, now))
        silence = {key: now - heard_at for key, heard_at in self._heard_at.items()}
        dropping = (key for key, at in self._dropped_at.items() if now - at < _LOSS_SECONDS)
        lost = {key: (self._streams[key].dropped, 0) for key in dropping}
        job = Job(attempt, self._history, silence, lost, is_live=True)
        found = [finding for finding in diagnose(job) if finding.holds]
        self._onsets = {(f.kind, f.phase, *f.ranks): self._with_onset(f) for f in found}
        return job, found

    def _counts_again(self, report: Status, known: Status | None) -> bool:
        if report.step < 0 or (known and report.events <= known.events):
            return False
        before, self._in_step[report.rank] = self._in_step.get(report.rank, 0), report.step
        return bool(known) and report.step < before - 1

    def _follow(self, report: Status, known: Status | None) -> None:
        """What is known of steps is void when a rank starts again."""
        last = self._trainers.get(report.rank, report)
        if report.started_ns < last.started_ns:
            return
        if report.stream != last.stream:
            self._trainers = {
                r: s for r, s in self._trainers.items() if s.started_ns > last.seen_ns
            }
            self._start_anew()
        self._trainers[report.rank] = report
        if not known and not report.ended:  # Its earlier events may never be read.
            self._history.first_heard_ns[report.rank] = report.seen_ns

    def _complete_below(self, attempt: Attempt, now: float) -> float:
        """A rank that has stopped while the others go on is not waited for."""
        history = self._history
        running = [s.rank for s in trainers(attempt.streams).values() if not s.ended]
        if not running:
            return max(history.last_step.values(), default=-1) + 1
        for rank in running:
            if (step := history.last_step.get(rank, -1)) != self._stepped.get(rank, (None,))[0]:
                self._stepped[rank] = step, now
        stepped = [self._stepped[rank] for rank in running]
        latest = max(at for _, at in stepped)
        lag = _DEVICE_LAG_STEPS * history.uses_device
        return min(step for step, at in stepped if latest - at < _STALLED_SECONDS) + 1 - lag

    def _with_onset(self, finding: Finding) -> Finding:
        """A cause may be older than the steps that are kept."""
        old = self._onsets.get((finding.kind, finding.phase, *finding.ranks))
        if old and old.steps and finding.steps and old.steps[0] < finding.steps[0]:
            since = (f"since step {f.steps[0]}" for f in (finding, old) if f.steps)
            finding.summary = finding.summary.replace(next(since), next(since), 1)
            finding.steps, finding.since_ns = (old.steps[0], finding.steps[1]), old.since_ns
        return finding
