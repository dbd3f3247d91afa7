"""How a process has ended, as a cause, as words and as evidence."""

from typing import Any

from ticktrace._shared import notes_file
from ticktrace_analysis.causes import Cause
from ticktrace_analysis.model.stops.observations import Ending
from ticktrace_analysis.model.stops.rank_state import RankState
from ticktrace_analysis.wording import counted, listed

_CAUSES_BY_EXCEPTION_KIND = {
    notes_file.LOADER: Cause.LOADER_DIED,
    notes_file.OUT_OF_MEMORY: Cause.OUT_OF_MEMORY,
    notes_file.DEVICE: Cause.DEVICE_ERRORS,
}
_MEMORY_FACTS = {
    "requested": "{} was asked for",
    "capacity": "{} is the whole",
    "free": "{} was free",
    "allocated": "{} was allocated",
    "reserved_unused": "{} was reserved but unused",
    "peak_allocated": "at most {} had been allocated",
}
_MAX_QUOTED_CHARACTERS = 160  # of a message in a summary; the evidence has all of it


def cause(state: RankState) -> Cause:
    """Why a rank has ended, going by itself alone."""
    ending = state.ending
    if state.termination:
        return Cause.SIGNAL
    if ending.exception:
        return _CAUSES_BY_EXCEPTION_KIND.get(ending.exception.kind, Cause.EXCEPTION)
    if ending.oom_kills:
        return Cause.OUT_OF_MEMORY
    if ending.signal:
        return Cause.SIGNAL
    if ending.exit_code is not None:
        return Cause.EXITED
    return Cause.EXCEPTION if state.stream.state == "failed" else Cause.UNKNOWN


def verbs(state: RankState) -> tuple[str, str]:
    """What one rank and what several did, such as "was killed by SIGKILL"."""
    ending = state.ending
    if state.termination:
        return _passive(f"ended by {state.termination.signal}")
    if ending.exception:
        return _active(f"raised {ending.exception.type}")
    if ending.oom_kills:
        return _passive("killed by the kernel, out of memory,")
    if ending.has_crashed:
        return _active(f"crashed with {ending.signal}")
    if ending.signal:
        return _passive(f"killed by {ending.signal}")
    if ending.exit_code is not None:
        return _active(f"exited with code {ending.exit_code}")
    if state.has_left_a_wait_open:
        return _active("caught a collective's error and left")
    return _active("crashed") if state.stream.state == "failed" else _passive("killed")


def verbs_for_waiting(states: list[RankState]) -> tuple[str, str]:
    """What these ranks do or did in the collective that they are in."""
    if not any(state.has_failed for state in states):
        return "waits", "wait"
    kinds = {state.ending.exception.kind for state in states if state.ending.exception}
    if notes_file.TIMEOUT in kinds:
        return _active("timed out")
    has_raised = kinds or any(state.has_left_a_wait_open for state in states)
    return _active("failed" if has_raised else "waited")


def quoted_message(state: RankState) -> str:
    """The end of a summary that has the beginning of the exception's message, or nothing."""
    exception = state.ending.exception
    if not exception or not exception.message or state.termination:
        return ""
    is_cut = len(exception.message) > _MAX_QUOTED_CHARACTERS
    return f': "{exception.message[:_MAX_QUOTED_CHARACTERS]}{"..." if is_cut else ""}"'


def details(state: RankState) -> list[str]:
    """What a summary leaves out of its end, in sentences."""
    ending = state.ending
    sentences = []
    if ending.exception:
        facts = ending.exception.details
        memory = [words.format(facts[key]) for key, words in _MEMORY_FACTS.items() if key in facts]
        if memory:
            sentences.append(f"Of its device's memory, {listed(memory)}.")
    return sentences + oom_details(ending)


def how_it_ended(state: RankState) -> str:
    """Such as "raised ValueError and exited with code 1", or nothing if that is not known."""
    ending = state.ending
    ways = [f"raised {ending.exception.type}"] if ending.exception else []
    signal = state.termination.signal if state.termination else ending.signal
    if signal:
        ways.append(f"got {signal}")
    if ending.exit_code is not None:
        ways.append(f"exited with code {ending.exit_code}")
    return listed(ways)


def oom_details(ending: Ending) -> list[str]:
    """The kills that the kernel has counted around a process's end, in sentences."""
    return [
        f"The kernel counted {counted(count, 'kill')} for lack of memory"
        f" {'in its control group' if place == 'cgroup' else 'on its host'}."
        for place, count in ending.oom_kills.items()
    ]


def evidence(state: RankState) -> dict[str, Any]:
    """All that is known of its end."""
    ending = state.ending
    facts: dict[str, Any] = {}
    if ending.exception:
        facts["exception"] = ending.exception.type
        if ending.exception.message:
            facts["message"] = ending.exception.message
        facts |= ending.exception.details
    signal = state.termination.signal if state.termination else ending.signal
    if signal:
        facts["signal"] = signal
    if ending.exit_code is not None:
        facts["exit_code"] = ending.exit_code
    return facts | oom_evidence(ending)


def oom_evidence(ending: Ending) -> dict[str, int]:
    """The kills that the kernel has counted around a process's end."""
    return {f"{place}_oom_kills": count for place, count in ending.oom_kills.items()}


def _active(words: str) -> tuple[str, str]:
    return words, words


def _passive(words: str) -> tuple[str, str]:
    return f"was {words}", f"were {words}"
