"""What is remembered of each stream of a job, as arrays. A stream's place in them is its slot."""

import numpy as np

from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import Array, layout
from ticktrace_schemas.seen import SeenEvents

NO_INDEX = -1
_STREAM = layout(
    u8="id",
    # Each of these is an event's index.
    i8="last_closed"  # the span of the last step that has been closed, or NO_INDEX
    " before_last_closed"  # that of the step before it
    " revisable_from"  # that of the step before the oldest that a late span can revise
    " summed_below"  # the first that had not come at the last closing
    " intact_from"  # the first after all that were let go for want of room
    " next_index"  # after the highest that has come
    " passed_on_below"  # the first of the spans that have not been passed on
    # Times are Unix ns on the stream's own clock.
    " closed_end_ns"  # when the last closed step ended
    " closed_number"  # its number
    " step_end_ns step_ns"  # when the last step ended, closed or not; and its length
    " progress_ns"  # when its last span ended
    " passed_on_ns",  # the same, as far as the readers of the summaries know
    f8="heard_at",  # in seconds, on the clock of whoever summarizes
    i4="rank partition",
    u4="attempt host",  # numbers in `texts`
    u1="is_imported uses_device has_late_spans is_due needs_revision is_unfinished has_ended",
)
_MAX_TEXTS = 200_000


class StreamTable:
    """`table["rank"]` has each slot's rank, and is changed in place."""

    def __init__(self) -> None:
        self.seen = SeenEvents()
        self.keys: list[str] = []  # by slot: its key in `seen`
        self.texts = [""]  # of attempts, hosts and groups
        self._text_numbers = {"": 0}
        self._slots: dict[int, int] = {}  # by id
        self._free_slots: list[int] = []
        self._columns = {name: np.zeros(0, _STREAM[name]) for name in _STREAM.names or ()}

    def __getitem__(self, name: str) -> Array:
        return self._columns[name]

    def __len__(self) -> int:
        return len(self._slots)

    def text_number(self, text: str) -> int:
        """A text's number in `texts`. Past a limit, new ones are all the empty text."""
        number = self._text_numbers.get(text)
        if number is None:
            if len(self.texts) >= _MAX_TEXTS:
                return 0
            number = self._text_numbers[text] = len(self.texts)
            self.texts.append(text)
        return number

    def slots(self, batch: Batch) -> Array:
        """The slot of each row of a batch's streams. A new stream gets one."""
        ids = batch.streams["id"].tolist()
        slots = list(map(self._slots.get, ids))
        if None in slots:
            slots = [
                self._slot(batch, row) if slot is None else slot for row, slot in enumerate(slots)
            ]
        return np.array(slots, np.int32)

    def in_use(self) -> Array:
        """The slots that have a stream."""
        return np.fromiter(self._slots.values(), np.int32, len(self._slots))

    def forget(self, slots: Array) -> None:
        """Frees these slots. No span of theirs may be held."""
        for slot in slots.tolist():
            del self._slots[int(self["id"][slot])]
            self.seen.bounds.pop(self.keys[slot], None)
            self.seen.bounds.pop(f"{self.keys[slot]}/flows", None)
            self._free_slots.append(slot)
        for column in self._columns.values():
            column[slots] = 0

    def _slot(self, batch: Batch, row: int) -> int:
        stream = batch.streams[row]
        stream_id = int(stream["id"])
        if stream_id in self._slots:
            return self._slots[stream_id]
        if not self._free_slots:
            self._grow()
        slot = self._slots[stream_id] = self._free_slots.pop()
        self.keys[slot] = f"{stream_id:016x}"
        self["id"][slot] = stream_id
        self["rank"][slot] = stream["rank"]
        self["is_imported"][slot] = stream["imported"]
        for name in ("last_closed", "before_last_closed", "revisable_from"):
            self[name][slot] = NO_INDEX
        for name in ("attempt", "host"):
            self[name][slot] = self.text_number(batch.strings[stream[name]])
        return slot

    def _grow(self) -> None:
        size = len(self.keys)
        added = max(size, 8)
        self.keys += [""] * added
        self._columns = {name: np.pad(column, (0, added)) for name, column in self._columns.items()}
        self._free_slots = list(reversed(range(size, size + added)))
