"""The field numbers and enum values of Perfetto's `perfetto_trace.proto` that the writer uses.

Each class stands for the message of that name.
"""

TRACE_PACKET = 1
"""The only field of the outermost message, `Trace`."""


class TracePacket:
    """One record of a trace."""

    TIMESTAMP = 8
    TRUSTED_PACKET_SEQUENCE_ID = 10
    TRACK_EVENT = 11
    INTERNED_DATA = 12
    SEQUENCE_FLAGS = 13
    TRACK_DESCRIPTOR = 60
    # The values of SEQUENCE_FLAGS.
    SEQ_INCREMENTAL_STATE_CLEARED = 1
    SEQ_NEEDS_INCREMENTAL_STATE = 2


class TrackEvent:
    """The begin or the end of a slice, an instant, or a counter's value."""

    CATEGORY_IIDS = 3
    DEBUG_ANNOTATIONS = 4
    LEGACY_EVENT = 6
    TYPE = 9
    NAME_IID = 10
    TRACK_UUID = 11
    DOUBLE_COUNTER_VALUE = 44
    # The values of TYPE.
    TYPE_SLICE_BEGIN = 1
    TYPE_SLICE_END = 2
    TYPE_INSTANT = 3
    TYPE_COUNTER = 4


class LegacyEvent:
    """The fields of Chrome's JSON format that a TrackEvent has no place for."""

    PHASE = 2
    UNSCOPED_ID = 6
    BIND_TO_ENCLOSING = 12


class DebugAnnotation:
    """One argument of an event."""

    BOOL_VALUE = 2
    INT_VALUE = 4
    DOUBLE_VALUE = 5
    STRING_VALUE = 6
    NAME = 10


class TrackDescriptor:
    """Declares the track of a process, a thread or a counter."""

    UUID = 1
    NAME = 2
    PROCESS = 3
    THREAD = 4
    PARENT_UUID = 5
    COUNTER = 8


class ProcessDescriptor:
    """The process that a track stands for."""

    PID = 1
    LEGACY_SORT_INDEX = 3
    PROCESS_NAME = 6


class ThreadDescriptor:
    """The thread that a track stands for."""

    PID = 1
    TID = 2
    LEGACY_SORT_INDEX = 3
    THREAD_NAME = 5


class InternedData:
    """Tables of strings, to which later events refer by number."""

    EVENT_CATEGORIES = 1
    EVENT_NAMES = 2
    # The fields of an entry in either table.
    ENTRY_IID = 1
    ENTRY_NAME = 2
