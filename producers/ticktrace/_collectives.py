"""A collective's arguments, as the ring has them. A group's members are encoded only once."""

from __future__ import annotations

from ticktrace._shared import layout
from ticktrace._shared.text import MAX_NAME_CHARACTERS, as_count, encode, encode_args
from ticktrace._stream import process
from ticktrace._text import Encoded
from ticktrace._writer import backend

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

MAX_GROUPS = 4096
# This holds 65,536 ranks, and two such groups fit in one record of the log.
_MAX_MEMBERS_CHARACTERS = 400_000
_COMPARABLE_TYPES = (list, tuple, range, frozenset)
_REMEMBERED_SIZES = 32
_REMEMBERED_GROUPS_PER_SIZE = 4

# By their number: the last members that were given, each with their JSON.
_recent_members: dict[int, tuple[tuple[Any, Encoded], ...]] = {}
_groups: dict[tuple[str, str | None, str], EncodedGroup] = {}


class EncodedGroup:
    """What all of a group's collectives have in common. `find_group` makes it.

    `offset` is its place in the ring's table of groups. Without one, each event has it all.
    """

    def __init__(self, name: str, ranks: str | None, mesh_dim: str, may_add: bool) -> None:
        mesh_member = f',"mesh_dim":{encode(mesh_dim)}' if mesh_dim else ""
        # An open span shows only the beginning of its arguments, so the long one is last.
        self._head = f'{{"group":{encode(name)}'.encode()
        self._tail = f'{mesh_member},"ranks":{ranks or "null"}}}'.encode()
        self.offset = process.add_group(self._head + self._tail) if may_add else None

    def arguments(self, seq: int, size_bytes: int, more_args: bytes) -> bytes:
        """Return one collective's text. `more_args` are JSON members, each after a comma."""
        if self.offset is not None:
            numbers = layout.COLLECTIVE.pack(layout.COLLECTIVE_MARK, self.offset, seq, size_bytes)
            return numbers + more_args
        return self._head + _count_members(seq, size_bytes) + more_args + self._tail


def as_json(text: bytes, groups: bytes) -> bytes:
    """Return any event's arguments as a JSON object. `groups` is its ring's table of groups."""
    if text[0] != layout.COLLECTIVE_MARK:
        return text
    _, offset, seq, size_bytes = layout.COLLECTIVE.unpack_from(text)
    (group_size,) = layout.GROUP.unpack_from(groups, offset)
    start = offset + layout.GROUP.size
    unclosed_group = groups[start : start + group_size - 1]
    return unclosed_group + _count_members(seq, size_bytes) + text[layout.COLLECTIVE.size :] + b"}"


def find_group(name: str, ranks: str | None, mesh_dim: str = "") -> EncodedGroup:
    """Return the group of this name and these members, which are JSON, or None for every rank."""
    key = (name, ranks, mesh_dim)
    group = _groups.get(key)
    if group is None:
        has_room = len(_groups) < MAX_GROUPS
        group = EncodedGroup(name, ranks, mesh_dim, may_add=has_room)
        if has_room:
            _groups[key] = group
    return group


def script_arguments(name: str, ranks: str | None, seq: int, args: dict[str, object]) -> bytes:
    """Return the text of a script's own collective, whose `args` may have a `seq` of their own."""
    others = dict(args)
    if "seq" in others:
        seq = _take_count(others, "seq")
    size_bytes = _take_count(others, "bytes")
    if not others:
        return find_group(name, ranks).arguments(seq, size_bytes, b"")
    mesh_dim = others.get("mesh_dim")
    if type(mesh_dim) is str and 0 < len(mesh_dim) <= MAX_NAME_CHARACTERS:
        del others["mesh_dim"]
    else:
        mesh_dim = ""
    more_args = b"," + encode_args(others)[1:-1] if others else b""
    return find_group(name, ranks, mesh_dim).arguments(seq, size_bytes, more_args)


def encode_ranks(ranks: Iterable[int]) -> Encoded:
    """Return a group's members as a sorted JSON array.

    To compare them with those of an earlier call is a hundred times as quick as to encode them.
    """
    given: Any = ranks
    if type(given) not in _COMPARABLE_TYPES:
        given = given.tolist() if getattr(given, "ndim", 0) == 1 else list(given)
    size = len(given)
    recent = _recent_members.get(size, ())
    for earlier, text in recent:
        if earlier is given or backend.have_same_items(earlier, given) or earlier == given:
            return text

    array = repr(sorted(set(map(int, given)))).replace(" ", "")
    text = Encoded(array if len(array) <= _MAX_MEMBERS_CHARACTERS else '"<too large>"')
    if set(map(type, given)) == {int}:  # Any other kind of item might change in place.
        if len(_recent_members) > _REMEMBERED_SIZES:
            _recent_members.clear()
        kept = list(given) if type(given) is list else given
        _recent_members[size] = ((kept, text), *recent)[:_REMEMBERED_GROUPS_PER_SIZE]
    return text


def _count_members(seq: int, size_bytes: int) -> bytes:
    seq_member = b',"seq":%d' % seq if seq >= 0 else b""
    size_member = b',"bytes":%d' % size_bytes if size_bytes >= 0 else b""
    return seq_member + size_member


def _take_count(args: dict[str, object], key: str) -> int:
    """Remove an argument that is a whole number from 0, and return it. Any other stays."""
    count = as_count(args.get(key))
    if count is None:
        return layout.NO_COUNT
    del args[key]
    return count
