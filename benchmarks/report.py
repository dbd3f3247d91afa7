"""Formats measurements, and compares them with their targets."""

import statistics
from typing import NamedTuple


def spread(values, digits=2):
    """Formats values as "median (least to most)", or a lone value as itself."""
    median = statistics.median(values)
    if len(values) == 1:
        return f"{median:,.{digits}f}"
    return f"{median:,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def verdict(is_met):
    """Returns the word for a target that is met, or missed."""
    return "met" if is_met else "MISSED"


def ratios(numerators, denominators):
    """Divides two sequences, item by item."""
    pairs = zip(numerators, denominators, strict=True)
    return [numerator / denominator for numerator, denominator in pairs]


class Row(NamedTuple):
    """One line of `make bench`. It has one target, which is for the median of `values`."""

    title: str
    costs: str  # the measurements that `values` come from
    values: list[float]
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    def __str__(self):
        median = statistics.median(self.values)
        if self.at_most is None:
            target = f"at least {self.at_least:g}: {verdict(median >= self.at_least)}"
        else:
            target = f"at most {self.at_most:g}: {verdict(median <= self.at_most)}"
        digits = 1 if median >= 10 else 2
        result = f"{spread(self.values, digits)} {self.unit}"
        return f"| {self.title} | {self.costs} | {result} | {target} |"
