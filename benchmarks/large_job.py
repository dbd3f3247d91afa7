"""The workers of a large job, beside the last release's on the same events.

The job is `loadgen`'s default, with a step a second.
"""

from functools import cache
from typing import NamedTuple

from benchmarks import scraping
from benchmarks.relay import Relay
from benchmarks.report import Row, spread
from benchmarks.workers import RELEASE, TODAY, TRACE_FILES
from ticktrace_loadgen.shape import JobShape, PlantedFault

RANKS = 10_000
SECONDS = 45
MIN_SECONDS = 25  # A straggler needs 20 steps.
_FAULTY_RANK = 37
_HEALTHY_STEP_SECONDS = 0.8  # With the straggler's delay, a step takes a second.
_HANG_STEP = 6
_HANG_SECONDS = 20
_EVENTS = "ticktrace_events_total"


class _Delay(NamedTuple):
    """From a hang until the end of the first scrape that names its rank."""

    job_seconds: float  # by the events that the sink had counted, as hosts go on sending samples
    wall_seconds: float  # which is more where a worker is behind

    def __str__(self):
        return f"{self.job_seconds:.1f} s, {self.wall_seconds:.1f} by the wall clock"


def straggling_job(ranks):
    """Returns the shape of a job that has a straggler throughout."""
    fault = PlantedFault.STRAGGLER
    return JobShape(ranks, _HEALTHY_STEP_SECONDS, fault=fault, fault_rank=_FAULTY_RANK % ranks)


@cache
def _relays(brokers, ranks, seconds):
    """Today's pipeline and the release's, whose runs the parts share."""
    relays = [Relay(each, brokers, straggling_job(ranks), seconds) for each in (TODAY, RELEASE)]
    assert relays[0].events == relays[1].events
    return relays


def sink_rows(brokers, ranks, seconds):
    """Yields the CPU of the Prometheus sink, and the time of its scrape."""
    relays = _relays(brokers, ranks, seconds)
    runs = [relay.run("prometheus") for relay in relays]
    pages = [run.scrapes[-1].page for run in runs]
    for relay, page in zip(relays, pages, strict=True):
        assert scraping.total(_EVENTS, page) == relay.events, relay.version.name
    assert runs[0].findings == [("straggler", str(_FAULTY_RANK % ranks))], runs[0].findings

    ours, theirs = runs
    title = f"The Prometheus sink of {ranks:,} ranks; the last release"
    costs = "; ".join(f"{run.cores:.2f} cores{_lag(run, seconds)}" for run in runs)
    yield Row(title, costs, [ours.cores / theirs.cores], "of it", at_most=0.25)

    times = [[scrape.seconds for scrape in run.scrapes] for run in runs]
    series = [
        f"{scraping.count_series(page):,} series,"
        f" {scraping.total('ticktrace_series_overflow_total', page):,} past a cap"
        for page in pages
    ]
    title = "Its scrape at the default caps, by the wall clock; the last release"
    yield Row(title, f"{series[0]}; {series[1]}, {spread(times[1])} s", times[0], "s", at_most=0.5)


def worker_rows(brokers, ranks, seconds):
    """Yields the CPU of all workers together, with trace files and without."""
    relays = _relays(brokers, ranks, seconds)
    for files, flags in ((TRACE_FILES, ()), ("none", ("--files=none",))):
        totals = []
        costs = []
        for relay in relays:
            runs = {
                stage: relay.run(stage, *(flags if stage == "traces" else ()))
                for stage in relay.version.workers
            }
            totals.append(sum(run.cores for run in runs.values()))
            shares = [f"{stage} {run.cores:.2f}{_lag(run, seconds)}" for stage, run in runs.items()]
            costs.append(f"{totals[-1]:.2f} cores: {', '.join(shares)}")
        title = f"All workers of {ranks:,} ranks, with `--files {files}`; the last release"
        yield Row(title, "; ".join(costs), [totals[0] / totals[1]], "of it", at_most=0.5)
        events = f"{relays[0].events / seconds:,.0f} events a second"
        yield Row("The same, in cores", events, [totals[0]], "cores", at_most=1)


def hang_rows(brokers, ranks):
    """Yields how long after a rank has stopped `/metrics` names it."""
    ours, theirs = (_delay_until_named(each, brokers, ranks) for each in (TODAY, RELEASE))
    title = f"From a hang among {ranks:,} ranks until a scrape names it; the last release"
    costs = f"{ours or 'never'}; {theirs or 'never'}"
    seconds = ours.job_seconds if ours else float("inf")
    yield Row(title, costs, [seconds], "s of the job's time", at_most=15)


def _delay_until_named(version, brokers, ranks):
    rank = _FAULTY_RANK % ranks
    shape = JobShape(ranks, fault=PlantedFault.HANG, fault_rank=rank, fault_step=_HANG_STEP)
    hung_at = _HANG_STEP * shape.step_seconds  # when that step is due, and so a little early
    seconds = round(hung_at + _HANG_SECONDS)
    relay = Relay(version, brokers, shape, seconds, ends=False, watch_from=hung_at)
    for scrape in relay.run("prometheus").scrapes:
        if scraping.findings(scrape.page) == [("hang", str(rank))]:
            read_until = relay.job_seconds(scraping.total(_EVENTS, scrape.page))
            return _Delay(read_until - hung_at, scrape.ended_at - hung_at)
    return None


def _lag(run, seconds):
    """Says how long a worker took, if it was not done soon after the job."""
    took = run.scrapes[-1].ended_at
    return f" (done after {took:.0f} s of {seconds})" if took > 1.2 * seconds else ""
