"""Arranges events as slices, counter values and flow points, for every format."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ticktrace_schemas.rows import NO_STEP, Array, EventFlag, EventKind
from ticktrace_store.traces import arguments, byte_columns
from ticktrace_store.traces.events import SortedEvents

MARK_DURATION = -1
"""The duration of a slice that is an instant, and not a span."""

_CHUNK_BYTES = 16 << 20
_ITEM_BYTES = 256  # what one item counts as in a chunk, besides its arguments


@dataclass(frozen=True)
class DrawnItems:
    """Slices, counter values or flow points, as columns of one length.

    All have `ns`, and `track`, `name` and `category`, which are positions in the lists of
    the drawing and of the piece.
    """

    columns: dict[str, Array]

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    def __len__(self) -> int:
        return len(self["ns"])

    def take(self, positions: Array | slice) -> "DrawnItems":
        """Returns the items at these positions."""
        return DrawnItems({name: column[positions] for name, column in self.columns.items()})

    def chunks(self, args_bytes: Array | int = 0) -> Iterator["DrawnItems"]:
        """Splits the items into chunks that are each small enough to be held once encoded."""
        sizes = np.full(len(self), _ITEM_BYTES) + args_bytes
        chunk_numbers = np.cumsum(sizes) // _CHUNK_BYTES
        stops = np.flatnonzero(np.diff(chunk_numbers, append=-1)) + 1
        for start, stop in pairwise([0, *stops]):
            yield self.take(slice(start, stop))


@dataclass(frozen=True)
class DrawnPiece:
    """A part of a trace, laid out so that a writer only has to encode it.

    - `slices` are spans and marks, with `duration`, `step`, `unfinished` and `args`, which is a
      position in `args`, a column of bytes. On each track they nest, and are in order of start.
    - `counters` have a finite `value`.
    - `flow_points` have `is_end`, and their flow's number as `value`. Each is inside a span or on a
      mark, since a viewer attaches a flow to a slice.
    """

    names: list[str]
    categories: list[str]
    args: pa.Array
    slices: DrawnItems
    counters: DrawnItems
    flow_points: DrawnItems

    def slice_chunks(self) -> Iterator[DrawnItems]:
        """Splits the slices into chunks."""
        return self.slices.chunks(args_bytes=byte_columns.lengths(self.args)[self.slices["args"]])


def of_events(events: SortedEvents, tracks: Array, points_outside_spans: Array) -> DrawnPiece:
    """Draws events on their tracks. `points_outside_spans` has positions of flow points."""
    name_codes, names = events.text_column("name")
    category_codes, categories = events.text_column("category")
    is_span = events.kind == EventKind.SPAN
    is_point = events.kind >= EventKind.FLOW_START
    is_counter = (events.kind == EventKind.COUNTER) & np.isfinite(events.value)
    # A flow point that is in no span is also drawn as a mark, to which it can attach.
    is_slice = ~(is_point | is_counter)
    is_slice[points_outside_spans] = True
    is_slice[_redundant_marks(is_slice, is_span, is_point, tracks, events.ns)] = False

    common = {"track": tracks, "ns": events.ns, "name": name_codes, "category": category_codes}
    values = {"value": events.value}
    counters = DrawnItems(common | values).take(np.flatnonzero(is_counter))

    # At equal times a viewer keeps the file's order: slices, then starts, then ends.
    points = np.flatnonzero(is_point)
    points = points[np.argsort(events.kind[points], kind="stable")]
    is_end = events.kind == EventKind.FLOW_END
    flow_points = DrawnItems(common | values | {"is_end": is_end}).take(points)

    slices = np.flatnonzero(is_slice)
    args, columns = _argument_columns(events, slices)
    columns |= DrawnItems(common).take(slices).columns
    columns["duration"] = np.where(is_span, events.duration, MARK_DURATION)[slices]
    return DrawnPiece(names, categories, args, DrawnItems(columns), counters, flow_points)


def of_marks(name: str, category: str, tracks: Array, ns: Array, args: list[str]) -> DrawnPiece:
    """Draws marks of one name, each with its own arguments as JSON."""
    zeros = np.zeros(len(ns), np.int64)
    marks = DrawnItems(
        {
            "track": tracks,
            "ns": ns,
            "name": zeros,
            "category": zeros,
            "args": np.arange(len(ns)),
            "step": np.full(len(ns), NO_STEP),
            "unfinished": np.zeros(len(ns), bool),
            "duration": np.full(len(ns), MARK_DURATION),
        }
    )
    none = marks.take(slice(0))
    return DrawnPiece([name], [category], byte_columns.from_fragments(args), marks, none, none)


def _argument_columns(events: SortedEvents, slices: Array) -> tuple[pa.Array, dict[str, Array]]:
    """Returns the texts of the arguments, and the slices' `args`, `step` and `unfinished`.

    A writer can simply append the last two. Where that would clash with the user's arguments, the
    merged JSON is added to the texts, and those two are cleared.
    """
    codes, stored_args = events.arguments()
    codes = codes[slices]
    kinds = events.kind[slices]
    steps = events.step[slices]
    is_unfinished = ((events.flags[slices] & EventFlag.UNFINISHED) > 0) & (kinds == EventKind.SPAN)
    is_point = kinds >= EventKind.FLOW_START
    needs_merge = arguments.need_reencoding(stored_args)[codes] & ~is_point
    needs_merge |= kinds == EventKind.COUNTER
    added_args = ["{}"]
    codes[is_point] = len(stored_args)
    steps[is_point] = NO_STEP

    for i in np.flatnonzero(needs_merge).tolist():
        if kinds[i] == EventKind.COUNTER:
            # A graph cannot show NaN or infinity, nor JSON hold it.
            text = f'{{"value":"{json.dumps(events.value[slices[i]])}"}}'
        else:
            text = stored_args[codes[i]].as_py().decode()
        codes[i] = len(stored_args) + len(added_args)
        added_args.append(arguments.merge(text, int(steps[i]), bool(is_unfinished[i])))
    steps[needs_merge] = NO_STEP
    is_unfinished[needs_merge] = False
    texts = pa.concat_arrays([*stored_args.chunks, byte_columns.from_fragments(added_args)])
    return texts, {"args": codes, "step": steps, "unfinished": is_unfinished}


def _redundant_marks(
    is_slice: Array, is_span: Array, is_point: Array, tracks: Array, ns: Array
) -> Array:
    """Finds the flow points that need no mark, since the slice before is one at the same time."""
    slices = np.flatnonzero(is_slice)
    is_for_point = is_point[slices[1:]]
    points = slices[1:][is_for_point]
    previous = slices[:-1][is_for_point]
    is_same_place = (ns[points] == ns[previous]) & (tracks[points] == tracks[previous])
    redundant: Array = points[is_same_place & ~is_span[previous]]
    return redundant
