"""Encodes a raw batch as the last release's shipper would have sent the same events.

Its records are of version 1, in which a collective's group, number and size are in its arguments.
"""

import io
from dataclasses import replace

import fastavro
import numpy as np

from ticktrace_schemas import codec, packing, rows
from ticktrace_schemas.rows import EventFlag, EventKind

_EVENT = np.dtype([each for each in rows.RAW_EVENT.descr if each[0] not in rows.COLLECTIVE_COLUMNS])
_OPEN_SPAN_BYTES = 192  # An open span shows only the arguments that fit into so many.


def encode(batch):
    """Returns the values of the batch's records."""
    header, schema = codec.schema("raw.v1")
    values = []
    for part in _without_collective_columns(batch).split(codec.MAX_BATCH_BYTES):
        buffer = io.BytesIO()
        fastavro.schemaless_writer(buffer, schema, packing.pack(part)._asdict())
        values.append(header + buffer.getvalue())
    return values


def _without_collective_columns(batch):
    events = batch.events
    short = np.flatnonzero(events["flags"] & EventFlag.SHORT_ARGS)
    texts = map(
        _whole_arguments,
        batch.texts(events["args"][short]),
        batch.texts(events["group"][short]),
        events["seq"][short].tolist(),
        events["bytes"][short].tolist(),
        (events["kind"][short] == EventKind.OPEN).tolist(),
    )
    args = events["args"].copy()
    args[short] = len(batch.strings) + np.arange(len(short))
    flags = events["flags"] & ~np.uint8(EventFlag.SHORT_ARGS)
    events = events.replace(_EVENT, args=args, flags=flags)
    whole = replace(batch, strings=[*batch.strings, *texts], events=events)
    # This leaves out the strings that are repeated, or no longer used.
    return whole.select(np.arange(len(events)), np.arange(len(batch.streams)))


def _whole_arguments(short_args, group, seq, size, is_open):
    """The release's hooks put the members last, so that a search for the numbers ends early."""
    name, _, members = group.partition(',"ranks":')
    head = f'{name},"seq":{seq},"bytes":{size},{short_args[1:-1]}'
    whole = f'{head},"ranks":{members}'
    return head + "}" if is_open and len(whole) > _OPEN_SPAN_BYTES else whole
