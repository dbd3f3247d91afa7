"""Queries whose lines go on between steps, however long those take.

Grafana's rate interval is a few scrapes. Where no step has ended in it, a ratio of rates is 0 / 0.
"""

from collections.abc import Callable

_Increase = Callable[[str], str]  # from a counter's selector to how much that has grown


def _rate_over(window: str) -> _Increase:
    return lambda counter: f"rate({counter}[{window}])"


def _since_the_start(counter: str) -> str:
    return counter


_USUAL_RATE = _rate_over("$__rate_interval")


def mean_step_seconds(job: str = "") -> str:
    """Returns each job's mean step: of those in the rate interval, or else its latest."""
    mean = _mean("ticktrace_step_duration_seconds", "training_job", job, _USUAL_RATE)
    parts = f"max by (training_job, part) (ticktrace_step_part_seconds{job})"
    return f"{mean} or sum by (training_job) ({parts})"


def mean_span_seconds(selector: str, running: str) -> str:
    """Returns the mean of each name. `running` has a series for as long as the job runs."""
    histogram = "ticktrace_span_duration_seconds"
    return _widening(lambda increase: _mean(histogram, "name", selector, increase), running)


def step_quantile_seconds(quantile: float, job: str, running: str) -> str:
    """Returns a quantile of one job's steps."""

    def of(increase: _Increase) -> str:
        buckets = increase(f"ticktrace_step_duration_seconds_bucket{job}")
        return f"histogram_quantile({quantile}, sum by (le) ({buckets})) >= 0"  # It drops NaN.

    return _widening(of, running)


def ratio_by_rank(counter: str, whole: str, running: str) -> str:
    """Returns how much a counter has grown for each rank, as a share of how much another has."""

    def of(increase: _Increase) -> str:
        return f"max by (rank) ({increase(counter)}) / (max by (rank) ({increase(whole)}) > 0)"

    return _widening(of, running)


def _mean(histogram: str, by: str, selector: str, increase: _Increase) -> str:
    total = f"sum by ({by}) ({increase(f'{histogram}_sum{selector}')})"
    count = f"sum by ({by}) ({increase(f'{histogram}_count{selector}')})"
    return f"{total} / ({count} > 0)"


def _widening(query: Callable[[_Increase], str], running: str) -> str:
    """Takes the query over the shortest time that gives it a value."""
    longer = f"{query(_rate_over('10m'))} or {query(_since_the_start)}"
    return f"{query(_USUAL_RATE)} or (({longer}) and on () {running})"
