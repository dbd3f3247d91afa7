"""A rank is as fast as ever, and has more to do."""

from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.causes import Cause
from ticktrace_analysis.explanations.suspicion import Reading, Suspicion
from ticktrace_analysis.wording import size

_MIN_RATIO = 1.05
_MIN_SHARE_OF_GROWTH = 0.5  # of its passes' time, that its work has to account for
_MAX_SLOWNESS_OF_SOUND = 1.25


@dataclass(frozen=True)
class LargerInputs:
    """Its model is given more elements in a step."""

    cause = Cause.MORE_WORK

    elements: Reading
    has_culprit: bool
    is_sound: bool  # The work accounts for all of its time.

    def advice(self) -> str:
        if not self.has_culprit:
            return "See whether the batches were meant to grow then."
        return (
            f"{_verdict(self.is_sound)} Give the ranks equal work: shuffle before sharding, pack"
            " sequences, or batch by the number of tokens."
        )

    def details(self) -> list[str]:
        elements = self.elements
        return [
            f"Its inputs are {elements.value / elements.usual:.1f} times as large:"
            f" {elements.value:,.0f} elements a step{elements.beside_usual('{:,.0f}'.format)}."
        ]

    def evidence(self) -> dict[str, Any]:
        return self.elements.evidence("input_elements") | _work_ratio(self.elements)


@dataclass(frozen=True)
class MoreTokens:
    """It has the larger part of all-to-alls, as a rank with a popular expert does."""

    cause = Cause.MORE_WORK

    sizes: Reading  # in a step
    is_sound: bool

    def advice(self) -> str:
        return (
            f"{_verdict(self.is_sound)} Balance the routing: add a load-balancing loss or a"
            " capacity factor, or spread the popular experts over more ranks."
        )

    def details(self) -> list[str]:
        sizes = self.sizes
        return [
            f"It gets {sizes.value / sizes.usual:.1f} times the tokens: its part of the uneven"
            f" `all_to_all` calls is {size(sizes.value)} a step{sizes.beside_usual(size)}."
        ]

    def evidence(self) -> dict[str, Any]:
        return self.sizes.evidence("all_to_all_bytes") | _work_ratio(self.sizes)


def more_work(suspicion: Suspicion) -> LargerInputs | MoreTokens | None:
    """The work beyond the usual has to be enough for the lost time, and for the longer passes."""
    passes = suspicion.read(lambda usage: usage.per_step("forward", "backward"), of_like_work=True)
    time_ratio = passes.value / passes.usual if passes.usual > 0 else 1

    def is_enough(work: Reading, power: int) -> bool:
        if not work.value >= _MIN_RATIO * work.usual > 0:
            return False
        growth = (work.value / work.usual) ** power - 1
        explains_passes = growth >= _MIN_SHARE_OF_GROWTH * (time_ratio - 1)
        return explains_passes and suspicion.accounts_for(work.excess / work.value)

    def is_sound(work: Reading, power: int) -> bool:
        return time_ratio <= _MAX_SLOWNESS_OF_SOUND * (work.value / work.usual) ** power

    # Attention takes time with the square of a sequence's length.
    elements = suspicion.read(lambda usage: usage.per_step("input_elements"), of_like_work=True)
    if is_enough(elements, power=2):
        return LargerInputs(elements, suspicion.has_culprit, is_sound(elements, power=2))
    sizes = suspicion.read(lambda usage: usage.per_step("uneven_bytes"), of_like_work=True)
    if suspicion.is_in_compute and is_enough(sizes, power=1):
        return MoreTokens(sizes, is_sound(sizes, power=1))
    return None


def _verdict(is_sound: bool) -> str:
    if is_sound:
        return "Its host is sound."
    return "It is slower than its work explains, so look at it again once that is even."


def _work_ratio(work: Reading) -> dict[str, Any]:
    return {"work_ratio": round(work.value / work.usual, 2)}
