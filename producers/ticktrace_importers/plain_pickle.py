"""Loads a pickle of plain data: dicts, lists, short tuples, strings and numbers.

Refusing classes is not enough. Python's unpickler allocates as much as a memo index asks for, and
overflows the C stack when it hashes a deep tuple. So the opcodes are checked before it runs. A few
bytes can also stand for billions of values by referring to one list again and again, so the result
is measured before anything walks it.
"""

import io
import pickle
import pickletools
import re
from typing import Any, NoReturn

from ticktrace_schemas.errors import BadInput

MAX_OPCODES = 8_000_000
MAX_EXPANDED_VALUES = 64_000_000
MAX_DEPTH = 16
_CHARACTERS_PER_VALUE = 8  # A string counts as one more value for each so many characters.

# The protocol, perhaps the length of the first frame, and then an empty dict.
_DICT_START = re.compile(rb"\x80[\x02-\x05](?:\x95.{8})?\}", re.DOTALL)
_SCALARS = {
    *("NONE", "NEWTRUE", "NEWFALSE", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE"),
}
_CONTAINERS = {
    *("EMPTY_DICT", "EMPTY_LIST", "EMPTY_TUPLE", "MARK"),
    *("APPEND", "APPENDS", "SETITEM", "SETITEMS"),
}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_MEMO_READS = {"BINGET", "LONG_BINGET"}
_MEMO_WRITES = {"BINPUT", "LONG_BINPUT", "MEMOIZE"}
_START_AND_END = {"PROTO", "STOP"}
_FRAME_HEADER_BYTES = 9
_CLASS_REFERENCES = {"GLOBAL", "STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4"}


class _Refused(Exception):
    """The pickle has something other than plain data. The caller adds the file and the place."""


class _DataUnpickler(pickle.Unpickler):
    """An unpickler that never loads a class, a function or a persistent object."""

    def find_class(self, module: str, name: str, /) -> NoReturn:
        raise pickle.UnpicklingError("it names a class or a function")

    def persistent_load(self, persistent_id: Any, /) -> NoReturn:
        raise pickle.UnpicklingError("it has a persistent id")


def starts_with_dict(head: bytes) -> bool:
    """Whether these are the first bytes of a pickled dict."""
    return bool(_DICT_START.match(head))


def load(data: bytes, name: str) -> Any:
    """Returns a pickle's value. Raises BadInput, in which `name` stands for the file."""
    _check_opcodes(data, name)
    try:
        value = _DataUnpickler(io.BytesIO(data)).load()
    except (pickle.UnpicklingError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise BadInput(f"{name}: the pickle is damaged: {error}") from None
    try:
        _expanded_size([value], depth=0, sizes={})
    except _Refused as error:
        raise BadInput(f"{name}: {error}") from None
    return value


def _check_opcodes(data: bytes, name: str) -> None:
    file = io.BytesIO(data)
    checker = _OpcodeChecker(len(data))
    position: int | None = 0  # of the opcode that is being checked
    try:
        for count, (opcode, argument, position) in enumerate(pickletools.genops(file)):
            if count == MAX_OPCODES:
                raise _Refused(f"the pickle has over {MAX_OPCODES:,} opcodes")
            checker.check(opcode.name, argument, position or 0)
    except _Refused as error:
        raise BadInput(f"{name}: byte {position}: {error}") from None
    except ValueError as error:
        is_cut_short = file.tell() == len(data)
        cause = "the file is cut short" if is_cut_short else f"the pickle is damaged: {error}"
        raise BadInput(f"{name}: byte {file.tell()}: {cause[:200]}") from None
    if file.tell() < len(data):
        raise BadInput(f"{name}: byte {file.tell()}: more data follows the end of the pickle")


class _OpcodeChecker:
    """Follows a pickle's opcodes, and refuses those that are not safe to run."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._frame_end = 0  # It is 0 outside a frame.
        self._scalars_on_top = 0  # how many values at the top of the stack are known as scalars
        self._memo_is_scalar: dict[int, bool] = {}

    def check(self, opcode: str, argument: Any, position: int) -> None:
        if self._frame_end and position >= self._frame_end:
            self._end_frame(position)
        if opcode in _MEMO_READS:
            is_scalar = self._memo_is_scalar.get(argument)
            self._scalars_on_top = self._scalars_on_top + 1 if is_scalar else 0
        elif opcode in _SCALARS:
            self._scalars_on_top += 1
        elif opcode in _CONTAINERS:
            self._scalars_on_top = 0
        elif opcode in _MEMO_WRITES:
            self._write_memo(argument)
        elif opcode in _TUPLE_LENGTHS:
            if self._scalars_on_top < _TUPLE_LENGTHS[opcode]:
                raise _Refused("a tuple is nested, expected one of strings or numbers")
            self._scalars_on_top = 0
        elif opcode in _CLASS_REFERENCES:
            shown = f" ({argument[:60]!r})" if isinstance(argument, str) else ""
            raise _Refused(f"the pickle names a class or a function{shown}, which is never loaded")
        elif opcode == "FRAME":
            self._begin_frame(position, argument)
        elif opcode not in _START_AND_END:
            raise _Refused(f"the pickle has the opcode {opcode}, expected only plain data")

    def _begin_frame(self, position: int, length: int) -> None:
        if self._frame_end:
            raise _Refused("the pickle is damaged: a frame begins inside another")
        self._frame_end = position + _FRAME_HEADER_BYTES + length
        if self._frame_end > self._size:
            raise _Refused(f"the file is cut short, expected {self._frame_end:,} bytes or more")

    def _end_frame(self, position: int) -> None:
        """The unpickler would read other opcodes than these if one lay across a frame's end."""
        if position > self._frame_end:
            raise _Refused("the pickle is damaged: a frame ends inside an opcode")
        self._frame_end = 0

    def _write_memo(self, index: int | None) -> None:
        next_index = len(self._memo_is_scalar)
        if index is None:
            index = next_index
        if index > next_index + 1:  # Picklers count from 0 or from 1.
            raise _Refused(f"the memo index is {index:,}, expected {next_index:,}")
        self._memo_is_scalar[index] = self._scalars_on_top > 0


def _expanded_size(container: Any, depth: int, sizes: dict[int, int]) -> int:
    """Counts a container's values as if none were shared. `sizes` has those counted, by id."""
    if depth > MAX_DEPTH:
        raise _Refused(f"the pickle's values are nested over {MAX_DEPTH} deep")
    size = 1
    for item in container.values() if type(container) is dict else container:
        if type(item) is str:
            size += 1 + len(item) // _CHARACTERS_PER_VALUE
        elif type(item) in (dict, list, tuple):
            size += sizes.get(id(item)) or _expanded_size(item, depth + 1, sizes)
        else:
            size += 1
    if size > MAX_EXPANDED_VALUES:
        raise _Refused(
            f"the pickle's shared references stand for over {MAX_EXPANDED_VALUES:,} values"
        )
    sizes[id(container)] = size
    return size
