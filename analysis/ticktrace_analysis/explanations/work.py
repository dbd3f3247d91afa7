"""A rank is as fast as ever, and has more to do."""

from dataclasses import dataclass
from typing import Any

from ticktrace_analysis.causes import Cause
from ticktrace_analysis.explanations.suspicion import Reading, Suspicion
from ticktrace_analysis.wording import size

_MIN_RATIO = 1.05


@dataclass(frozen=True)
class LargerInputs:
    """Its model is given more elements in a step."""

    cause = Cause.MORE_WORK

    elements: Reading
    has_culprit: bool

    def advice(self) -> str:
        if not self.has_culprit:
            return "The hosts are sound. See whether the batches were meant to grow then."
        return (
            "Its host is sound. Give the ranks equal work: shuffle before sharding, pack sequences,"
            " or batch by the number of tokens."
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

    def advice(self) -> str:
        return (
            "Its host is sound. Balance the routing: add a load-balancing loss or a capacity"
            " factor, or spread the popular experts over more ranks."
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
    """The work beyond the usual has to be enough, though time may grow faster than size does."""

    def is_enough(work: Reading) -> bool:
        is_larger = work.value >= _MIN_RATIO * work.usual > 0
        return is_larger and suspicion.accounts_for(work.excess / work.value)

    elements = suspicion.read(lambda usage: usage.per_step("input_elements"), of_like_work=True)
    if is_enough(elements):
        return LargerInputs(elements, suspicion.has_culprit)
    sizes = suspicion.read(lambda usage: usage.per_step("uneven_bytes"), of_like_work=True)
    return MoreTokens(sizes) if suspicion.is_in_compute and is_enough(sizes) else None


def _work_ratio(work: Reading) -> dict[str, Any]:
    return {"work_ratio": round(work.value / work.usual, 2)}
