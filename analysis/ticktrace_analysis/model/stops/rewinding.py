"""Takes ranks back to where they stood before the job ended.

A timeout or a signal's handler closes the spans that a rank was stuck in. With the ranks put back
in those, the same rules give the same verdict as they did while the job hung.
"""

from dataclasses import replace
from itertools import pairwise

from ticktrace._shared import notes_file
from ticktrace_analysis.model.groups import CommunicationGroups
from ticktrace_analysis.model.parts import Part, Trait, classify
from ticktrace_analysis.model.stops import calls
from ticktrace_analysis.model.stops.progress import Progress
from ticktrace_analysis.model.stops.rank_state import Moment, RankState
from ticktrace_schemas.rows import EventFlag

_MAX_OWN_FAULT_NS = 10**9  # A call that is wrong in itself raises sooner than this.


def rewind(
    states: dict[int, RankState], groups: CommunicationGroups, hang_limit_ns: float
) -> dict[int, RankState]:
    """The states in which to look for a cause. They stay as they are unless a rank has failed."""
    failed = [state for state in states.values() if state.has_failed]
    if not failed:
        return states
    stalls = {rank: _last_stall(state, hang_limit_ns) for rank, state in states.items()}
    progress = Progress(groups, states)
    given_up = {state.rank for state in failed if _has_given_up(state, states, progress)}
    cut_short = {state.rank for state in failed if _was_cut_short(state, stalls[state.rank])}
    cut_short -= given_up
    has_hung = any(stalls[rank] for rank in given_up | cut_short)
    last_waits = {rank: _last_wait(states[rank], stalls[rank]) for rank in given_up}
    long_waits = (wait for wait in last_waits.values() if wait and wait.ns > _MAX_OWN_FAULT_NS)
    first_gave_up_ns = min((wait.end_ns for wait in long_waits), default=None)

    rewound = {}
    for rank, state in states.items():
        moment = stalls[rank] if has_hung else None
        may_have_waited = rank in cut_short or _was_killed_on_leaving(state, moment)
        if rank in given_up:
            moment = last_waits[rank]
            if moment and first_gave_up_ns and moment.start_ns > first_gave_up_ns:
                # It has come at last, and has found the others gone.
                moment = _gap_around(state, first_gave_up_ns)
                may_have_waited = True
        elif _has_raised(state):
            has_left_span = state.ending.exception and state.ending.exception.left_span
            moment = _last_entry(state, is_call=False) if has_left_span else None
        elif state.termination and not moment:
            moment = Moment(_until_ns(state), _until_ns(state))
        state = replace(state, moment=moment)
        has_waited = bool(state.collectives) if may_have_waited else rank in given_up
        rewound[rank] = replace(state, has_waited=has_waited)
    return rewound


def _until_ns(state: RankState) -> int:
    """When its end began. What follows a signal is its handler's work, unless it trains on."""
    signal = state.termination
    return signal.at_ns if signal and signal.at_ns >= _last_step_start_ns(state) else state.end_ns


def _last_step_start_ns(state: RankState) -> int:
    steps = (s for s in state.last_spans if classify(s.category, s.name)[0] == Part.STEP)
    return max((span.start_ns for span in steps), default=0)


def _last_stall(state: RankState, hang_limit_ns: float) -> Moment | None:
    """The last time without progress that is as long as a hang, unless a step has begun since."""
    spans = state.last_spans
    # Before the first end that is kept, there were spans which are not.
    first_end_ns = min((span.end_ns for span in spans), default=0)
    earlier_starts_ns = [span.start_ns for span in spans if span.start_ns < first_end_ns]
    since_ns = max([*earlier_starts_ns, _last_step_start_ns(state)])
    gaps = (gap for gap in reversed(_gaps(state)) if gap.start_ns >= since_ns)
    return next((gap for gap in gaps if gap.ns > hang_limit_ns), None)


def _gaps(state: RankState) -> list[Moment]:
    """The times between the starts and ends of its last spans, until its end began."""
    until_ns = _until_ns(state)
    edges_ns = {edge for span in state.last_spans for edge in (span.start_ns, span.end_ns)}
    earlier_ns = sorted(edge for edge in edges_ns or {state.progress_ns} if edge < until_ns)
    return [Moment(*edges) for edges in pairwise([*earlier_ns, until_ns])]


def _gap_around(state: RankState, time_ns: int) -> Moment | None:
    return next((gap for gap in _gaps(state) if gap.end_ns >= time_ns), None)


def _has_raised(state: RankState) -> bool:
    return state.ending.exception is not None and not state.termination


def _was_cut_short(state: RankState, stall: Moment | None) -> bool:
    """Whether it was still in its stall when a signal or a watchdog's `os._exit` came."""
    if not stall or stall.end_ns < _until_ns(state) or _has_raised(state):
        return False
    if state.ending.oom_kills:
        return False
    # NCCL's watchdog aborts a rank whose collective has timed out.
    return not state.ending.has_crashed or state.ending.signal == "SIGABRT"


def _was_killed_on_leaving(state: RankState, stall: Moment | None) -> bool:
    """Whether a signal ended it after its stall, before it had begun anything else.

    A signal reaches ranks one by one. The first to die fails the others' waits, and these may
    have had theirs before their exceptions are noted.
    """
    is_killed = state.termination or state.ending.signal == "SIGKILL"
    if not stall or not is_killed or state.ending.oom_kills:
        return False
    return not any(stall.end_ns <= span.start_ns < _until_ns(state) for span in state.last_spans)


def _has_given_up(state: RankState, states: dict[int, RankState], progress: Progress) -> bool:
    """Whether its last collective has failed: its exception says so, or a member never came."""
    if state.termination:
        return False
    if state.has_left_a_wait_open:
        return True
    exception = state.ending.exception
    if exception and exception.kind:
        return exception.is_from_peer
    if state.stream.state != "failed" or not state.last_calls:
        return False
    call = state.last_calls[-1]
    if not call.traits & Trait.SYNCHRONISES or call.span.flags & EventFlag.RANGE:
        return False
    # It cannot have returned from this call, unless that raised for a fault of its own. Then the
    # others come later, or are ended on their way.
    waited_ns = state.end_ns - call.span.start_ns
    absent = (states[rank] for rank in progress.absent_from(call) if rank in states)
    return any(
        waited_ns > _MAX_OWN_FAULT_NS or (member.has_ended and member.end_ns <= state.end_ns)
        for member in absent
        if not member.stream.dropped
    )


def _last_wait(state: RankState, stall: Moment | None) -> Moment | None:
    """The time for which a rank that has given up had waited."""
    if stall and replace(state, moment=stall).entered:
        return stall
    last_call = _last_entry(state, is_call=True)
    exception = state.ending.exception
    has_timed_out = exception and exception.kind == notes_file.TIMEOUT
    if has_timed_out and last_call and last_call.ns < _MAX_OWN_FAULT_NS:
        # It may have waited for the store, or for a collective that is not traced.
        last_gap = _gap_around(state, state.end_ns)
        return last_gap if last_gap and last_gap.ns > _MAX_OWN_FAULT_NS else last_call
    return last_call


def _last_entry(state: RankState, is_call: bool) -> Moment | None:
    """The time from when it entered its last call, or its last span, until it left that."""
    spans = [span for span in state.last_spans if span.start_ns <= state.end_ns]
    if is_call:
        spans = list(filter(calls.is_call, spans))
    else:
        spans = [span for span in spans if not span.flags & EventFlag.RANGE]
    if not spans:
        return None
    return Moment(spans[-1].start_ns, min(spans[-1].end_ns, state.end_ns))
