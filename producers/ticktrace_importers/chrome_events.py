"""Turns the entries of a Chrome trace into events. The work is by column, a chunk at a time.

An event's index is the order in which it is added here, and is part of its identity in the store.
A change to that order needs a new stream id, or a second import would mix two numberings.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from ticktrace_importers.chrome_edges import EDGE_PHASES, EdgeMatcher
from ticktrace_importers.entries import ChromeEntry, times_ns
from ticktrace_importers.recording import ParsedFile
from ticktrace_importers.spool import EventRow, to_columns, to_ticks, value_row
from ticktrace_importers.values import (
    MAX_ARGS_CHARACTERS,
    BadValue,
    args_to_json,
    to_float,
    to_int,
    to_text,
)
from ticktrace_schemas.rows import NO_STEP, Array, EventFlag, EventKind

# Stand-ins for a `EventKind`, for the entries that do not become one event each.
_UNKNOWN = 0
_EDGE = 100
_IGNORED = 101
_METADATA = 102
_KIND_BY_PHASE = {
    "X": EventKind.SPAN,
    "C": EventKind.COUNTER,
    "M": _METADATA,
    **dict.fromkeys("iIRnTp", EventKind.MARK),
    **dict.fromkeys(EDGE_PHASES, _EDGE),
}
# Arguments that contain one of these are decoded. All others stay the text that they are.
_REASONS_TO_DECODE = ('"step"', '"unfinished"', "\\u")
_MAX_SHOWN_PHASE_CHARACTERS = 8


class ChromeEvents:
    """Adds a Chrome trace's events to a recording. Call `add` for each chunk, then `finish`."""

    def __init__(self, recording: ParsedFile) -> None:
        self.is_trace = False  # whether any entry has had a phase
        self._recording = recording
        self._edges = EdgeMatcher(recording, self._encode_args)

    def add(self, chunk: Sequence[ChromeEntry]) -> None:
        """Adds the next entries. A BadValue that it raises has the entry's index in the chunk."""
        kinds = self._classify(chunk)
        timed = np.flatnonzero((kinds != _UNKNOWN) & (kinds < _IGNORED))
        starts_ns, has_start = _times_ns(chunk, timed, "ts")
        is_span = has_start & (kinds[timed] == EventKind.SPAN)
        durations_ns, _ = _times_ns(chunk, timed[is_span], "dur")
        ends_ns = starts_ns.copy()
        ends_ns[is_span] += durations_ns

        self._count_skipped("events with no ts", (~has_start).sum())
        self._count_skipped("spans with a negative dur", (ends_ns < starts_ns).sum())
        is_valid = has_start & (ends_ns >= starts_ns)
        if not is_valid.any():
            return
        self._recording.last_ns = max(self._recording.last_ns, int(ends_ns[is_valid].max()))
        valid = timed[is_valid]
        self._add_timed(_take(chunk, valid), kinds[valid], starts_ns[is_valid], ends_ns[is_valid])

    def finish(self) -> None:
        """Adds the events that needed the whole file."""
        self._edges.finish()

    def close(self) -> None:
        self._edges.close()

    def _classify(self, chunk: Sequence[ChromeEntry]) -> Array:
        """Returns each entry's kind. It also applies metadata, and counts the unknown phases."""
        recording = self._recording
        phases = _column(chunk, "ph")
        if set(map(type, phases)) != {str}:
            phases = [phase if type(phase) is str else None for phase in phases]
        kinds = np.array([_KIND_BY_PHASE.get(phase, _UNKNOWN) for phase in phases])
        self.is_trace |= any(phases)

        # Metadata also counts in the part of a growing file that is imported already.
        for entry in _take(chunk, np.flatnonzero(kinds == _METADATA)):
            name = to_text(entry.name)
            if not recording.threads.apply_metadata(name, entry.pid, entry.tid, entry.arguments()):
                self._count_skipped("metadata events of other kinds")
        if recording.resume_from:
            already_imported = max(recording.resume_from.entries - recording.entry_count, 0)
            kinds[:already_imported] = _IGNORED
        recording.entry_count += len(chunk)

        for phase, count in Counter(_take(phases, np.flatnonzero(kinds == _UNKNOWN))).items():
            if phase:
                shown = phase[:_MAX_SHOWN_PHASE_CHARACTERS]
                self._count_skipped(f"events of phase {shown!a}", count)
            else:
                self._count_skipped("entries with no phase", count)
        return kinds

    def _count_skipped(self, reason: str, count: int = 1) -> None:
        if count:
            self._recording.skipped[reason] += int(count)

    def _add_timed(
        self, entries: list[ChromeEntry], kinds: Array, starts_ns: Array, ends_ns: Array
    ) -> None:
        """Adds spans, marks and counters in the file's order, and sets edges aside for `finish`."""
        recording = self._recording
        names = _to_texts(_column(entries, "name"))
        categories = _to_texts(_column(entries, "cat"))
        threads = recording.threads.numbers(_column(entries, "pid"), _column(entries, "tid"))
        args, steps, flags = self._read_args(entries, kinds)
        recording.is_trainer |= "collective" in categories

        is_counter = kinds == EventKind.COUNTER
        has_bind_id = np.array([entry.bind_id is not None for entry in entries])
        edges = np.flatnonzero((kinds == _EDGE) | (has_bind_id & ~is_counter))
        fields = (entries, starts_ns.tolist(), threads, steps.tolist(), names, categories, args)
        self._edges.add(zip(*(_take(column, edges) for column in fields), strict=True))

        slices = np.flatnonzero((kinds == EventKind.SPAN) | (kinds == EventKind.MARK))
        columns: dict[str, Any] = {
            "kind": kinds[slices],
            "start": to_ticks(starts_ns[slices]),
            "payload": np.where(kinds[slices] == EventKind.SPAN, to_ticks(ends_ns[slices]), 0),
            "thread": _take(threads, slices),
            "name": _take(names, slices),
            "category": _take(categories, slices),
            "args": _take(args, slices),
            "step": steps[slices],
            "flags": flags[slices],
        }
        recording.steps.note_many(columns)

        counter_rows = []
        counter_positions = []
        for i in np.flatnonzero(is_counter).tolist():
            ns = int(starts_ns[i])
            for row in self._counter_rows(entries[i], ns, threads[i], names[i], categories[i]):
                counter_rows.append(row)
                counter_positions.append(i)
        if counter_rows:
            file_order = np.argsort(np.r_[slices, counter_positions], kind="stable")
            recording.spool.add_many(columns, to_columns(counter_rows), order=file_order)
        else:
            recording.spool.add_many(columns)

    def _read_args(
        self, entries: list[ChromeEntry], kinds: Array
    ) -> tuple[list[str], Array, Array]:
        """Returns each entry's arguments as JSON, and the step and flags taken out of them."""
        steps = np.full(len(entries), NO_STEP)
        flags = np.zeros(len(entries), np.uint8)
        # Compact JSON has no newline, so a whole chunk can be decoded and searched at once.
        joined = b"\n".join([b"", *_column(entries, "args")]).decode()
        texts = [text if text != "{}" else "" for text in joined.split("\n")[1:]]
        reasons = [reason for reason in _REASONS_TO_DECODE if reason in joined]
        are_plain_objects = not reasons and joined.count("\n{") == len(texts)
        if are_plain_objects and max(map(len, texts)) <= MAX_ARGS_CHARACTERS:
            return texts, steps, flags

        for i, text in enumerate(texts):
            can_stay_text = (
                len(text) <= MAX_ARGS_CHARACTERS
                and (not text or text[0] == "{")
                and not any(reason in text for reason in reasons)
            )
            if can_stay_text or kinds[i] == EventKind.COUNTER:
                continue
            args = entries[i].arguments()
            step = to_int(args.get("step"))
            if step is not None and step >= 0:
                steps[i] = step
                del args["step"]
            if kinds[i] == EventKind.SPAN and args.get("unfinished") is True:
                flags[i] = EventFlag.UNFINISHED
                del args["unfinished"]
            texts[i] = self._encode_args(args)
        return texts, steps, flags

    def _counter_rows(
        self, entry: ChromeEntry, ns: int, thread: int, name: str, category: str
    ) -> Iterator[EventRow]:
        """Yields a row for each series in the arguments of a counter entry."""
        if entry.id is not None:
            name = f"{name}[{to_text(entry.id)}]"
        values = entry.arguments() or {"value": None}
        for series, value in values.items():
            number = to_float(value)
            if number is None:
                self._count_skipped("counter values that are not numbers")
            else:
                full_name = name if series == "value" else f"{name}.{to_text(series)}"
                yield value_row(EventKind.COUNTER, ns, number, thread, full_name, category)

    def _encode_args(self, args: dict[str, Any]) -> str:
        """Encodes arguments as JSON. If that is too long, the largest of them are left out."""
        text = args_to_json(args)
        if len(text) <= MAX_ARGS_CHARACTERS:
            return text
        self._count_skipped(f"arguments of over {MAX_ARGS_CHARACTERS:,} characters")
        sizes = {key: len(args_to_json({key: value})) for key, value in args.items()}
        kept = set()
        total_size = 0
        for key in sorted(sizes, key=sizes.__getitem__):
            total_size += sizes[key]
            if total_size > MAX_ARGS_CHARACTERS:
                break
            kept.add(key)
        return args_to_json({key: value for key, value in args.items() if key in kept})


def _column(entries: Iterable[ChromeEntry], field: str) -> list[Any]:
    return list(map(attrgetter(field), entries))


def _take(column: Any, positions: Array) -> list[Any]:
    """Returns the items of a list that are at these positions."""
    indexes = positions.tolist()
    if len(indexes) > 1:  # itemgetter is quicker, but makes a tuple only of two or more.
        return list(itemgetter(*indexes)(column))
    return [column[index] for index in indexes]


def _times_ns(chunk: Sequence[ChromeEntry], positions: Array, field: str) -> tuple[Array, Array]:
    """Applies `times_ns` to the entries at these positions. An error's index is in the chunk."""
    try:
        return times_ns(field, _column(_take(chunk, positions), field))
    except BadValue as error:
        error.entry_index = int(positions[error.entry_index])
        raise


def _to_texts(column: list[Any]) -> list[str]:
    """Applies `to_text` to a column, and if it has only strings, once to each distinct one."""
    if not set(map(type, column)) <= {str, type(None)}:
        return list(map(to_text, column))
    texts = {value: to_text(value) for value in set(column)}
    return list(map(texts.__getitem__, column))
