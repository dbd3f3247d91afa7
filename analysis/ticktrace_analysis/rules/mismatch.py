"""Ranks that have called different collectives under one number. The minority is at fault."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ticktrace._shared import frames
from ticktrace_analysis.causes import Cause
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.stops.calls import Call
from ticktrace_analysis.model.stops.rank_state import RankState
from ticktrace_analysis.rules._stopped import Demise, Standstill, Stop
from ticktrace_analysis.wording import NO_CULPRIT, name_ranks

_NEW_GROUP = "new_group"
# Each rank gives these a tensor of the same size and type.
_SAME_SIZE = ("all_reduce", "broadcast", "reduce", "reduce_scatter")
# No script pairs one of these with a call of another name.
_OPERATIONS = (*_SAME_SIZE, "all_gather", "all_to_all", "barrier", "gather", "scatter")
_MAX_SIDES_TOLD = 3
_HABIT_CALLS = 3  # among a rank's last spans, which are those of a dozen steps


class Signature(NamedTuple):
    """What all ranks have to agree on in one collective."""

    operation: str
    size_bytes: int | None = None
    dtype: str | None = None
    members: str | None = None  # of the group that it makes


@dataclass
class Side:
    """The ranks that have made the same call."""

    signature: Signature
    states: list[RankState]
    calls: list[Call]

    @property
    def ranks(self) -> list[int]:
        return [state.rank for state in self.states]

    @property
    def step(self) -> int:
        return self.states[0].step

    @property
    def call_site(self) -> str:
        """Where the user's code has made the call, if any of the ranks still shows that."""
        for state, call in zip(self.states, self.calls, strict=True):
            is_in_it = any(each.group_id == call.group_id for each in state.entered)
            stack = call.arguments.stack if state.stack_sample.dump else is_in_it and state.stack
            if stack:
                return frames.call_site(stack)
        return ""

    def describe(self) -> str:
        """Such as "`all_reduce` of 4 bytes of float32 in step 30, at f (train.py:7)"."""
        state = self.states[0]
        call = self.calls[0]
        arguments = call.arguments
        text = f"`{call.name}`"
        if self.signature.members:
            text += f" for ranks {self.signature.members}"
        elif arguments.bytes and call.name != "barrier":
            text += f" of {arguments.bytes} bytes"
            text += f" of {arguments.dtype}" if arguments.dtype else ""
        if state.pause:
            text += f" inside {'an' if state.pause == 'evaluation' else 'a'} {state.pause}"
        if call.span.step >= 0:
            text += f" in step {call.span.step}"
        elif state.step >= 0:
            text += f" after step {state.step_number}"
        return f"{text}, at {self.call_site}" if self.call_site else text

    def evidence(self) -> dict[str, Any]:
        arguments = self.calls[0].arguments
        facts = {
            "ranks": self.ranks,
            "operation": self.signature.operation,
            "bytes": arguments.bytes,
            "dtype": arguments.dtype,
            "sizes": arguments.sizes,
            "members": self.signature.members,
            "call_site": self.call_site or None,
        }
        return {name: value for name, value in facts.items() if value is not None}


@dataclass(kw_only=True, eq=False)
class Mismatch(Stop):
    """The first collective on which ranks disagree."""

    group: str
    seq: int
    sides: list[Side]  # the smallest first

    def summary(self, job: JobModel) -> str:
        odd, *others = self.sides
        rest = "; ".join(
            f"{name_ranks(side.ranks)} called {side.describe()}"
            for side in others[-(_MAX_SIDES_TOLD - 1) :]
        )
        what = f"{name_ranks(odd.ranks)} called {odd.describe()}, while {rest}"
        if self.cause == Cause.UNEVEN_STEPS:
            short = min(self.sides, key=lambda side: side.step)
            last = f"after step {short.states[0].step_number}"
            if self.culprit in short.states:
                what = f"{name_ranks(short.ranks)} ran out of steps first, {last}: {what}"
            else:
                went_on = f"{name_ranks(self.ranks)} went on when the rest ran out of steps"
                what = f"{went_on}, {last}: {what}"
        elif odd.signature.members:
            what = f"groups are made in different orders: {what}"
        return what + self.parting(job) if self.ranks else f"{NO_CULPRIT}: {what}"

    def advice(self, job: JobModel) -> str:
        if self.cause == Cause.UNEVEN_STEPS:
            return (
                "Give every rank the same number of batches, skip none alone, or use DDP's `join`."
            )
        if self.sides[0].signature.members:
            return "Every rank has to make every group, member or not, and in the same order."
        return (
            "Every rank has to make the same collectives in the same order, with the same sizes."
            " Look for a branch that only some ranks take."
        )

    def details(self, job: JobModel) -> list[str]:
        differs = f"The calls that differ are number {self.seq} of the group `{self.group}`."
        return [*super().details(job), differs]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        sides = [side.evidence() for side in self.sides]
        evidence = {"group": self.group, "seq": self.seq, **self.parted_in_step(job)}
        return super().evidence(job) | evidence | {"sides": sides}


@dataclass(kw_only=True, eq=False)
class HangOnMismatch(Mismatch, Standstill):
    """The ranks have waited for each other."""


@dataclass(kw_only=True, eq=False)
class DeathByMismatch(Mismatch, Demise):
    """The back end has noticed at once, as Gloo does with sizes."""


def detect(job: JobModel) -> Iterator[Mismatch]:
    """Yields the first mismatch in a group that ranks are blocked in. No allowance excuses it."""
    blocked = _blocked_ranks(job)
    blocked_in: dict[int, set[int]] = defaultdict(set)  # sequence numbers, by group
    for state in blocked:
        for call in state.entered:
            if call.group_id >= 0 and call.seq >= 0:
                blocked_in[call.group_id].add(call.seq)
    if job.stoppage.is_from_dumps:  # Gloo retires a call that has failed.
        for state in job.rank_states.values():
            for group_id, call in {call.group_id: call for call in state.last_calls}.items():
                if group_id >= 0 and call.seq >= 0:
                    blocked_in[group_id].add(call.seq)
    # Groups that were made in different orders fail at their first use, at the latest.
    if any(0 in seqs for seqs in blocked_in.values()):
        for group_id, group in enumerate(job.history.groups.all):
            if group.name == _NEW_GROUP and group.finished:
                blocked_in[group_id].add(max(group.finished.values()))

    found = (_first_mismatch(job, group_id, seqs) for group_id, seqs in blocked_in.items())
    sides = min(filter(None, found), key=_start_ns, default=None)
    if sides:
        yield _to_candidate(job, sides, blocked or sides[0].states)


def _blocked_ranks(job: JobModel) -> list[RankState]:
    """The ranks that have long been in a call, have given one up, or were aborted in one."""
    if not (job.stoppage.failed or job.stoppage.idle):
        return []
    idle = {state.rank for state in job.stoppage.idle}
    return [
        state
        for state in job.rank_states.values()
        if state.rank in idle or state.has_waited or state.ending.signal == "SIGABRT"
        if state.entered
    ]


def _first_mismatch(job: JobModel, group_id: int, blocked_in: set[int]) -> list[Side] | None:
    """The sides of a group's first call that ranks disagree on, up to the last that blocks any."""
    calls_by_seq: dict[int, list[tuple[RankState, Call]]] = defaultdict(list)
    last_seq = max(blocked_in)
    for rank in job.stoppage.waits.progress.entered(group_id).keys() & job.rank_states.keys():
        state = job.rank_states[rank]
        for call in state.last_calls:
            is_later = state.moment and call.span.start_ns > state.moment.start_ns
            if call.group_id == group_id and 0 <= call.seq <= last_seq and not is_later:
                calls_by_seq[call.seq].append((state, call))
    for seq, calls in sorted(calls_by_seq.items()):
        sides = _sides(calls, is_blocking=seq in blocked_in)
        if len(sides) > 1:
            return sides
    return None


def _sides(calls: list[tuple[RankState, Call]], is_blocking: bool) -> list[Side]:
    """One collective's calls by their signatures, the fewest first."""
    names = {call.name for _, call in calls}
    if names <= {"send", "recv"} or not (is_blocking or names <= {*_OPERATIONS, _NEW_GROUP}):
        return []
    sides: dict[Signature, Side] = {}
    for state, call in sorted(calls, key=lambda pair: pair[0].rank):
        signature = _signature(call, is_blocking)
        side = sides.setdefault(signature, Side(signature, [], []))
        side.states.append(state)
        side.calls.append(call)
    is_uneven_gather = names == {"all_gather"} and len(sides) == len(calls) > 2
    return [] if is_uneven_gather else sorted(sides.values(), key=lambda side: len(side.states))


def _signature(call: Call, is_blocking: bool) -> Signature:
    arguments = call.arguments
    if call.name == _NEW_GROUP:
        return Signature(call.name, members=str(arguments.members or "") or None)
    # Only the hooks and dumps give a dtype. A script's own `bytes` may mean anything.
    dtype = arguments.dtype
    has_one_size = call.name in _SAME_SIZE or (call.name == "all_gather" and is_blocking)
    if not has_one_size or not isinstance(dtype, str) or dtype.startswith("sparse"):
        return Signature(call.name)
    return Signature(call.name, arguments.bytes if type(arguments.bytes) is int else None, dtype)


def _start_ns(sides: list[Side]) -> int:
    return min(side.calls[0].span.start_ns for side in sides)


def _to_candidate(job: JobModel, sides: list[Side], blocked: list[RankState]) -> Mismatch:
    *minorities, majority = sides
    has_majority = len(majority.states) > len(minorities[-1].states)
    culprits = [state for side in minorities for state in side.states] if has_majority else []
    short = min(sides, key=lambda side: side.step)
    is_uneven = _has_left_its_loop(short) and any(side.step > short.step for side in sides)
    if is_uneven and not culprits:
        culprits = short.states
    peers = [side for side in sides if side.states[0] not in culprits]
    call = majority.calls[0]
    fields: dict[str, Any] = {
        "culprit": (culprits or sides[0].states)[0],
        "ranks": sorted(state.rank for state in culprits),
        "witnesses": [side.ranks[0] for side in peers][:4],
        "peers_step": peers[-1].step,
        "cause": Cause.UNEVEN_STEPS if is_uneven else Cause.COLLECTIVE_MISMATCH,
        "group": job.stoppage.waits.progress.group_name(call),
        "seq": call.seq,
        "sides": sides,
    }
    timed = max(blocked, key=lambda state: state.idle_ns)
    has_hung = job.stoppage.has_hung(timed)
    return HangOnMismatch(timed=timed, **fields) if has_hung else DeathByMismatch(**fields)


def _has_left_its_loop(side: Side) -> bool:
    """Whether its call is in no step, and is none that it makes after every step.

    Under the hooks a step lasts until the next begins, or until the loader has run out.
    """
    state = side.states[0]
    call = side.calls[0]
    alike = [
        each
        for each in state.last_calls
        if each.span.step < 0 and each.span.start_ns < call.span.start_ns
        if (each.name, each.arguments.bytes) == (call.name, call.arguments.bytes)
    ]
    return side.step >= 0 and call.span.step < 0 and not state.pause and len(alike) < _HABIT_CALLS
