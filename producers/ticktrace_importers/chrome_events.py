"""What each phase of the Chrome trace format becomes. The work is by column, a chunk at a time.

An event's index is the order in which it is added here, and is part of its identity in the store.
A change to that order needs a new stream id, or a second import would mix two numberings.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from ticktrace_importers import chrome_edges, values
from ticktrace_importers.chrome_edges import ChromeEdges
from ticktrace_importers.entries import Entry, times_ns
from ticktrace_importers.recording import Recording
from ticktrace_importers.spool import Row, columns_of, ticks, valued
from ticktrace_importers.values import BadValue, to_json, to_text, whole_number
from ticktrace_schemas.rows import NO_STEP, Array, Flag, Kind

_EDGE, _METADATA = 100, 101
_KINDS = {"X": Kind.SPAN, "C": Kind.COUNTER, "M": _METADATA, **dict.fromkeys("iIRnTp", Kind.MARK)}
_KINDS |= dict.fromkeys(chrome_edges.FLOWS | chrome_edges.PAIRED, _EDGE)
# Arguments with one of these are decoded. All others stay the text that they are.
_NOTABLE = ('"step"', '"unfinished"', "\\u")


class ChromeEvents:
    def __init__(self, recording: Recording) -> None:
        self.is_trace = False
        self._recording, self._skipped = recording, recording.skipped
        self._edges = ChromeEdges(recording, self._fitted)

    def add(self, chunk: Sequence[Entry]) -> None:
        """Raises BadValue, with the entry's position."""
        recording, phases = self._recording, _column(chunk, "ph")
        if set(map(type, phases)) != {str}:
            phases = [phase if type(phase) is str else None for phase in phases]
        kinds = np.array([_KINDS.get(phase, 0) for phase in phases])
        self.is_trace |= any(phases)
        for entry in _take(chunk, np.flatnonzero(kinds == _METADATA)):
            self._describe(entry)
        old = (recording.before.entries if recording.before else 0) - recording.entries
        recording.entries += len(chunk)
        kinds[: max(old, 0)] = _METADATA
        for phase, count in Counter(_take(phases, np.flatnonzero(kinds == 0))).items():
            self._skip(
                f"events of phase {phase[:8]!a}" if phase else "entries with no phase", count
            )

        at = np.flatnonzero((kinds != 0) & (kinds != _METADATA))
        starts, has_start = _times(chunk, at, "ts")
        ends, is_span = starts.copy(), has_start & (kinds[at] == Kind.SPAN)
        ends[is_span] += _times(chunk, at[is_span], "dur")[0]
        self._skip("events with no ts", (~has_start).sum())
        self._skip("spans with a negative dur", (ends < starts).sum())
        if (kept := has_start & (ends >= starts)).any():
            recording.last_ns = max(recording.last_ns, int(ends[kept].max()))
            self._add_timed(_take(chunk, at[kept]), kinds[at[kept]], starts[kept], ends[kept])

    def finish(self) -> None:
        """Adds the events that needed the whole file."""
        self._edges.finish()

    def close(self) -> None:
        self._edges.close()

    def _skip(self, what: str, count: int = 1) -> None:
        if count:
            self._skipped[what] += int(count)

    def _describe(self, entry: Entry) -> None:
        what = to_text(entry.name), entry.pid, entry.tid, entry.arguments()
        self._skip("metadata events of other kinds", not self._recording.threads.describe(*what))

    def _add_timed(self, chunk: list[Entry], kinds: Array, starts: Array, ends: Array) -> None:
        recording = self._recording
        names, categories = _texts(_column(chunk, "name")), _texts(_column(chunk, "cat"))
        threads = recording.threads.numbers(_column(chunk, "pid"), _column(chunk, "tid"))
        args, steps, flags = self._arguments(chunk, kinds)
        recording.is_trainer |= "collective" in categories
        is_bound = np.array([entry.bind_id is not None for entry in chunk]) & (
            kinds != Kind.COUNTER
        )
        at = np.flatnonzero((kinds == _EDGE) | is_bound)
        edges = chunk, starts.tolist(), threads, steps.tolist(), names, categories, args
        self._edges.add(zip(*(_take(column, at) for column in edges), strict=True))

        at = np.flatnonzero(kinds <= Kind.MARK)
        given = {"thread": threads, "name": names, "category": categories, "args": args}
        columns: dict[str, Any] = {name: _take(column, at) for name, column in given.items()}
        columns |= {"kind": kinds[at], "start": ticks(starts[at]), "step": steps[at]}
        columns |= {"payload": ticks(ends[at]) * (kinds[at] == Kind.SPAN), "flags": flags[at]}
        recording.steps.note_many(columns)
        counted = [
            (n, row)
            for n in np.flatnonzero(kinds == Kind.COUNTER).tolist()
            for row in self._counters(chunk[n], int(starts[n]), threads[n], names[n], categories[n])
        ]
        if not counted:
            return recording.rows.add_many(columns)
        places, counters = zip(*counted, strict=True)
        order = np.argsort(np.r_[at, places], kind="stable")
        recording.rows.add_many(columns, columns_of(counters), order=order)

    def _arguments(self, chunk: list[Entry], kinds: Array) -> tuple[list[str], Array, Array]:
        """With the steps and flags that they give."""
        joined = b"\n".join([b"", *_column(chunk, "args")]).decode()
        texts = [text if text != "{}" else "" for text in joined.split("\n")[1:]]
        steps, flags = np.full(len(chunk), NO_STEP), np.zeros(len(chunk), np.uint8)
        longest, words = values.MAX_ARGS_CHARACTERS, [w for w in _NOTABLE if w in joined]
        if not words and joined.count("\n{") == len(texts) and max(map(len, texts)) <= longest:
            return texts, steps, flags
        for at, text in enumerate(texts):
            is_plain = (
                len(text) <= longest and text[:1] in "{" and not any(w in text for w in words)
            )
            if is_plain or kinds[at] == Kind.COUNTER:
                continue
            args = chunk[at].arguments()
            if (step := whole_number(args.get("step"))) is not None and step >= 0:
                steps[at] = step
                del args["step"]
            if kinds[at] == Kind.SPAN and args.get("unfinished") is True:
                flags[at] = Flag.UNFINISHED
                del args["unfinished"]
            texts[at] = self._fitted(args)
        return texts, steps, flags

    def _counters(
        self, entry: Entry, ns: int, thread: int, name: str, category: str
    ) -> Iterator[Row]:
        if entry.id is not None:
            name = f"{name}[{to_text(entry.id)}]"
        for series, value in entry.arguments().items() or [("value", None)]:
            if (number := values.to_float(value)) is None:
                self._skip("counter values that are not numbers")
            else:
                full_name = name if series == "value" else f"{name}.{to_text(series)}"
                yield valued(Kind.COUNTER, ns, number, thread, full_name, category)

    def _fitted(self, args: dict[str, Any]) -> str:
        text = to_json(args)
        if len(text) <= values.MAX_ARGS_CHARACTERS:
            return text
        self._skip(f"arguments of over {values.MAX_ARGS_CHARACTERS:,} characters")
        sizes = {key: len(to_json({key: value})) for key, value in args.items()}
        room, kept = values.MAX_ARGS_CHARACTERS, set()
        for key in sorted(sizes, key=sizes.__getitem__):
            if (room := room - sizes[key]) >= 0:
                kept.add(key)
        return to_json({key: value for key, value in args.items() if key in kept})


def _column(chunk: Iterable[Entry], field: str) -> list[Any]:
    return list(map(attrgetter(field), chunk))


def _take(column: Any, at: Array) -> list[Any]:
    places = at.tolist()
    return list(itemgetter(*places)(column)) if len(places) > 1 else [column[n] for n in places]


def _times(chunk: Sequence[Entry], at: Array, field: str) -> tuple[Array, Array]:
    try:
        return times_ns(field, _column(_take(chunk, at), field))
    except BadValue as error:
        error.entry = int(at[error.entry])
        raise


def _texts(column: list[Any]) -> list[str]:
    if not set(map(type, column)) <= {str, type(None)}:
        return list(map(to_text, column))
    return list(map({value: to_text(value) for value in set(column)}.__getitem__, column))
