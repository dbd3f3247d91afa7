import statistics
from typing import NamedTuple


def spread(values, digits=2):
    low, middle, high = min(values), statistics.median(values), max(values)
    if len(values) == 1:
        return f"{middle:,.{digits}f}"
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def verdict(met):
    return "met" if met else "MISSED"


def ratios(above, below):
    return [a / b for a, b in zip(above, below, strict=True)]


class Row(NamedTuple):
    """One line of `make bench`. The target is for the median of `values`."""

    what: str
    costs: str
    values: list[float]
    unit: str
    least: float | None = None
    most: float | None = None

    def __str__(self):
        middle = statistics.median(self.values)
        met = middle >= self.least if self.most is None else middle <= self.most
        target = f"at least {self.least:g}" if self.most is None else f"at most {self.most:g}"
        result = f"{spread(self.values, 1 if middle >= 10 else 2)} {self.unit}"
        return f"| {self.what} | {self.costs} | {result} | {target}: {verdict(met)} |"
