"""The groups that a framework's collectives run in, and the spans of those collectives."""

from __future__ import annotations

from sys import intern
from typing import TYPE_CHECKING

from ticktrace._collectives import encode_ranks, find_group
from ticktrace._stream import process
from ticktrace._training import seq_counter
from ticktrace._writer import backend

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ticktrace._native import Span
    from ticktrace._stream import ProcessStream

_ASYNC_MEMBER = b',"async":true'


class Group:
    """Ranks that take part in collectives together. The default group's name is "world"."""

    def __init__(self, name: str, members: list[int], world_size: int, mesh_dim: str = "") -> None:
        """`mesh_dim` is the name that a device mesh has for the group, such as "tp"."""
        self.name = name
        self.members = members
        self._mesh_dim = mesh_dim
        self._ranks_json = None if len(members) == world_size else encode_ranks(members)
        self._pairs: dict[tuple[int, int], Group] = {}
        self.encoded = find_group(name, self._ranks_json, mesh_dim)

    def pair(self, sender: int, receiver: int) -> Group:
        """Return one direction between two members, given by their indexes, as a group.

        Each direction counts by itself, since the two ranks may post theirs in different orders.
        """
        if (sender, receiver) not in self._pairs:
            ranks = [self.members[sender], self.members[receiver]]
            name = f"{self.name} {ranks[0]}>{ranks[1]}"
            self._pairs[sender, receiver] = Group(name, ranks, 0, self._mesh_dim)
        return self._pairs[sender, receiver]

    def counter(self, stream: ProcessStream) -> Iterator[int]:
        """Return what numbers this group's collectives in a stream."""
        return seq_counter(stream, self.name, self._ranks_json)

    def next_seq(self) -> int | None:
        """Return the number of the next collective, or None if that is not to be recorded."""
        stream = process.current()
        if stream is None or stream.open_collectives:  # The script records this one itself.
            return None
        return next(self.counter(stream))

    def numbered_span(
        self, name: str, seq: int, size_bytes: int, is_async: bool, more_args: bytes = b""
    ) -> Span:
        """Return the span of a collective, which is not entered yet.

        One that `is_async` runs beside the job, and blocks it only during its `wait_span`.
        `more_args` are members of a JSON object, each after a comma.
        """
        if is_async:
            more_args += _ASYNC_MEMBER
        args = self.encoded.arguments(seq, size_bytes, more_args)
        return backend.make_span(name, "collective", args)

    def span(self, name: str, size_bytes: int, is_async: bool) -> Span | None:
        """Return `numbered_span` for the next collective, unless that is not to be recorded."""
        seq = self.next_seq()
        return None if seq is None else self.numbered_span(name, seq, size_bytes, is_async)


def wait_span(collective_span: Span) -> Span:
    """Return the span for the time that the job blocks on an asynchronous collective."""
    name, _, args = collective_span._parts()
    # An interned name is found in the writer's cache, which goes by identity.
    return backend.make_span(intern(f"wait {name}"), "wait", args.replace(_ASYNC_MEMBER, b"", 1))
