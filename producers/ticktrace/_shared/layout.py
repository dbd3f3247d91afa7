"""The numbers of the ring file. `_native.c` describes the format and its memory ordering."""

import struct
import zlib

MAGIC_VALUE = int.from_bytes(b"TICKRING", "little")
VERSION_VALUE = 1

# The header, as indexes of signed 64-bit words.
MAGIC, VERSION, CLOCK, CHECKSUMMED, CAPACITY, TEXT_CAPACITY = range(6)
HEAD, DROPPED, HIDDEN, STEP, ROLE, STATE, NAMES_SIZE, FLUSH_ASKED = range(8, 16)
TAIL, TEXT_TAIL, FLUSH_DONE, ALIVE_TICK, REQUESTS, DETAIL = range(16, 22)
HEADER_SIZE = 4096

ANCHOR = struct.Struct("=QQqq")
EVENT = struct.Struct("=QQqIIIIIBB")  # followed by the 16-bit check
NAME = struct.Struct("=II")
EVENT_SIZE, SLOT_SIZE, SLOT_EVENT_AT, SLOT_TEXT_SIZE = 48, 256, 16, 192

ANCHORS, SLOTS, SLOTS_KEPT_FROM_RANGES, NAMES_CAPACITY = 2048, 512, 64, 256 << 10
ANCHORS_AT = HEADER_SIZE
SLOTS_AT = ANCHORS_AT + ANCHORS * ANCHOR.size
NAMES_AT = SLOTS_AT + SLOTS * SLOT_SIZE
EVENTS_AT = NAMES_AT + NAMES_CAPACITY

INLINE_NAME = 0xFFFFFFFF
INLINE_END = b"\xff"
NO_STEP = -1

CLOCK_MONOTONIC, CLOCK_TSC, CLOCK_CNTVCT = range(3)

# These go into records unchanged, so they equal the enumerations of `ticktrace_schemas.rows`.
SPAN, MARK, COUNTER, PROBE, FLOW_START, FLOW_END = range(1, 7)
RANGE = 2
SCOPES = {"job": 0, "rank": 4, "process": 8}
WORKER, TRAINER = 0, 1
RUNNING, FINISHED, FAILED = 1, 2, 3

HOST_SAMPLES = ("cpu", "mem", "disk", "network")  # the bits of DETAIL, from the lowest


def file_size(capacity: int, text_capacity: int) -> int:
    return EVENTS_AT + capacity * EVENT_SIZE + text_capacity


def event_checksum(index: int, event: bytes, text: bytes) -> int:
    """The index takes part, so that what is left from the last lap of the ring does not pass."""
    return zlib.crc32(event + text, index & 0xFFFFFFFF) & 0xFFFF
