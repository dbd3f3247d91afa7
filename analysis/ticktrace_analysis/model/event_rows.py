"""Rows of the store's table, as the batch that the workers have had."""

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model.arrays import dictionary_codes, map_texts, numbers
from ticktrace_schemas import collectives
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.columns import Columns
from ticktrace_schemas.rows import EVENT, KIND_NAMES, STREAM, THREAD, Array

# The columns of the store that `to_batch` needs.
COLUMNS = [
    *("stream", "attempt", "host", "rank", "pid", "tid", "index", "kind", "category", "name"),
    *("start_ns", "duration_ns", "step", "value", "args", "flags"),
]


def to_batch(rows: pa.Table) -> Batch:
    """Each event gets a thread of its own. Of a stream, only its id, rank and names are known."""
    strings = [""]

    def string_numbers(column: pa.ChunkedArray) -> Array:
        codes, texts = dictionary_codes(column)
        first = len(strings)
        strings.extend(texts.to_pylist())
        return np.asarray(codes + first)

    codes, ids = dictionary_codes(rows["stream"])
    _, first_rows, stream_rows = np.unique(codes, return_index=True, return_inverse=True)
    streams = np.zeros(len(first_rows), STREAM)
    streams["id"] = [int(text, 16) for text in ids.take(codes[first_rows]).to_pylist()]
    streams["rank"] = numbers(rows["rank"])[first_rows]
    for name in ("attempt", "host"):
        streams[name] = string_numbers(rows[name].take(first_rows))

    threads = np.zeros(len(rows), THREAD)
    threads["stream"] = stream_rows
    threads["pid"] = numbers(rows["pid"])
    threads["tid"] = numbers(rows["tid"])

    arrays = {name: np.zeros(len(rows), EVENT[name]) for name in EVENT.names or ()}
    for name in ("index", "start_ns", "duration_ns", "step", "value", "flags"):
        arrays[name] = numbers(rows[name])
    for name in ("category", "name", "args"):
        arrays[name] = string_numbers(rows[name])
    arrays["kind"] = map_texts(rows["kind"], KIND_NAMES.index, np.uint8)
    arrays["thread"] = np.arange(len(rows))
    return collectives.with_columns(Batch(strings, streams, threads, Columns(EVENT, arrays)))
