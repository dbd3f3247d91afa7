"""One rank's call of a collective, as its span describes it."""

from typing import Any, NamedTuple

import msgspec

from ticktrace_analysis.model.groups import CommunicationGroups
from ticktrace_analysis.model.parts import START_UP, WAIT_PREFIX, Part, classify
from ticktrace_schemas.status import OpenSpan


class _Arguments(msgspec.Struct):
    """A script's own collective may give any value under these names."""

    bytes: Any = None
    dtype: Any = None
    sizes: Any = None
    members: Any = None
    stack: Any = None
    has_messages: Any = False


class Call(NamedTuple):
    """A collective, a message, or a stage of start-up in which ranks meet."""

    name: str
    group_id: int  # -1 if it is not known, as `seq` is
    seq: int
    span: OpenSpan

    @property
    def arguments(self) -> _Arguments:
        """What else its span says. Few calls are ever asked."""
        try:
            return msgspec.json.decode(self.span.args, type=_Arguments)
        except (msgspec.DecodeError, RecursionError):
            return _Arguments()

    @property
    def traits(self) -> int:
        """Its `Trait` bits."""
        return classify(self.span.category, self.span.name)[1]


def is_call(span: OpenSpan) -> bool:
    """Whether a span is a call, or the wait for one."""
    if span.category == START_UP:
        return '"seq":' in span.args
    return classify(span.category, span.name)[0] >= Part.COLLECTIVE


def read(groups: CommunicationGroups, rank: int, span: OpenSpan) -> Call:
    """The call that this span is, or waits for."""
    group_id, seq = groups.of_open_span(rank, span.args)
    return Call(span.name.removeprefix(WAIT_PREFIX), group_id, seq, span)
