"""The sizes, offsets and codes of the ring file.

`_native.c` describes the format and its memory ordering.
"""

import struct
import zlib

MAGIC_VALUE = int.from_bytes(b"TICKRING", "little")
VERSION_VALUE = 2
READABLE_VERSIONS = (1, 2)  # Version 1 has no groups, and is otherwise the same.

# The header's fields, as indexes of signed 64-bit words. These are set when the ring is made.
MAGIC = 0
VERSION = 1
CLOCK = 2  # which counter the ticks come from
CHECKSUMMED = 3  # 1 if events carry checksums, as those of the pure-Python writer do
CAPACITY = 4  # in events
TEXT_CAPACITY = 5  # in bytes

# The traced process writes these.
HEAD = 8  # events published
DROPPED = 9  # events that found no room
HIDDEN = 10  # spans that found no slot, and so could not be seen while open
STEP = 11  # the step in progress, or NO_STEP
ROLE = 12
STATE = 13
NAMES_SIZE = 14  # bytes used in the names table
FLUSH_REQUESTED = 15  # the token of the latest `flush()`
DETAIL = 21  # a bit for each of HOST_SAMPLES that a capture wants more often
SLOTS_REACHED = 22  # No slot from this one on has been used. 0 if that is not known.
# While this is above HEAD, the ring has only start-up, and `init` may yet rename the process.
PROVISIONAL = 24  # RETRACTED once it has
PULSE = 25  # rises twice a second while the watcher thread runs
SEES_SIGNALS = 26  # 1 if any end but SIGKILL's would be noted
FATAL_SIGNAL = 27  # its number, plus FROM_PARENT if the parent process has sent it
EXIT_CODE = 28  # plus EXITED
END_TICK = 29  # of either, if C has noted it
CAUGHT_SIGNAL = 30  # the last SIGTERM that the program has handled, written as FATAL_SIGNAL is
CAUGHT_TICK = 31

# The shipper writes these.
TAIL = 16  # events whose space may be used again
TEXT_TAIL = 17  # bytes of text whose space may be used again, modulo 2**32
FLUSH_DONE = 18  # the token of the latest `flush()` that is complete
ALIVE_TICK = 19  # changes for as long as a shipper reads the ring
REQUESTS = 20  # changes when the stream's file of capture requests is rewritten

# The words from 32 on are in `posts.py`.

ANCHOR = struct.Struct("=QQqq")  # segment, tick, monotonic ns, wall ns
# Start, payload, step, name, category, tid, text offset, text size, kind and flags.
# A 16-bit checksum follows.
EVENT = struct.Struct("=QQqIIIIIBB")
NAME = struct.Struct("=II")  # size and tid; the UTF-8 follows
GROUP = struct.Struct("=I")  # size; the JSON follows
# The beginning of a collective's text: COLLECTIVE_MARK, its group's offset, its seq and its bytes.
COLLECTIVE = struct.Struct("=BIqq")

# Sizes, and offsets within a record, in bytes.
WORD_SIZE = 8
HEADER_SIZE = 4096
EVENT_SIZE = 48
EVENT_NAME_AT = 24
EVENT_TID_AT = 32
EVENT_TEXT_POSITION_AT = 36
SLOT_SIZE = 256
SLOT_EVENT_AT = 16
SLOT_TEXT_SIZE = 192
NAMES_CAPACITY = 256 << 10
GROUPS_CAPACITY = 4 << 20

# Counts of records.
ANCHOR_COUNT = 2048
SLOT_COUNT = 512
SLOTS_KEPT_FROM_RANGES = 64

# Where each part of the file begins. The text follows the events, and the groups follow that.
ANCHORS_AT = HEADER_SIZE
SLOTS_AT = ANCHORS_AT + ANCHOR_COUNT * ANCHOR.size
NAMES_AT = SLOTS_AT + SLOT_COUNT * SLOT_SIZE
EVENTS_AT = NAMES_AT + NAMES_CAPACITY

UINT32_MASK = 0xFFFFFFFF  # Text offsets and thread ids are stored in 32 bits.
INLINE_NAME = 0xFFFFFFFF  # in the place of a name's offset: the name is in the event's text
INLINE_END = b"\xff"  # ends such a name
COLLECTIVE_MARK = 0xFE  # never a part of UTF-8
NO_COUNT = -1  # as a collective's seq or bytes
NO_STEP = -1
RETRACTED = -1
EXITED = 256
FROM_PARENT = 256

CLOCK_MONOTONIC = 0
CLOCK_TSC = 1
CLOCK_CNTVCT = 2

# The codes from here on go into records unchanged, so they equal the enumerations of
# `ticktrace_schemas.rows`. First, the kinds of event.
SPAN = 1
MARK = 2
COUNTER = 3
PROBE = 4
FLOW_START = 5
FLOW_END = 6

# An event's flags.
RANGE = 2
SCOPES = {"job": 0, "rank": 4, "process": 8}

# A stream's roles.
WORKER = 0
TRAINER = 1

# A stream's states.
RUNNING = 1
FINISHED = 2
FAILED = 3

HOST_SAMPLES = ("cpu", "mem", "disk", "network")  # the bits of DETAIL, from the lowest


def file_size(capacity: int, text_capacity: int) -> int:
    """Return the bytes of a ring file with this many events and bytes of text, and no groups."""
    return EVENTS_AT + capacity * EVENT_SIZE + text_capacity


def event_checksum(index: int, event: bytes, text: bytes) -> int:
    """Return the 16-bit checksum with which the pure-Python writer closes an event.

    The event's index takes part, so that what is left from the ring's last lap does not pass.
    """
    return zlib.crc32(event + text, index & UINT32_MASK) & 0xFFFF
