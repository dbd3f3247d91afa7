import pytest

from tests.support.batches import converted, delivered, event
from tests.support.deployment import scrape, total
from ticktrace_cli.server import listening
from ticktrace_schemas.rows import Flag, State
from ticktrace_schemas.topics import Topic
from ticktrace_sinks import job_metrics, prometheus
from ticktrace_sinks.prometheus import EXPIRY_SECONDS, PrometheusSink

MS = 10**6


class Harness:
    def __init__(self, *sharding):
        self.now = 1000.0
        self.sink = PrometheusSink(*sharding, clock=lambda: self.now)

    def feed(self, *batches, repeat=False):
        time_ms = int(self.now * 1000)
        self.sink.process(
            [delivered(Topic.TIMELINE, b, 0, time_ms, repeat=repeat) for b in batches]
        )
        self.sink.poll()
        with listening("127.0.0.1", 0, self.sink.samples, {}) as port:
            return scrape(f"http://127.0.0.1:{port}")


def steps(first, last, **about):
    made = (event("step", 0, 20 * MS, step=n) for n in range(first, last))
    return converted(*made, first=first, **about)


def test_a_resend_counts_once_and_totals_follow_the_streams_own_counts():
    samples = Harness().feed(steps(0, 3), steps(0, 5), steps(90, 91, dropped=7), steps(0, 3))
    assert total(samples, "ticktrace_events_total", training_job="job", rank="0") == 91
    assert total(samples, "ticktrace_events_dropped_total") == 7
    assert total(samples, "ticktrace_rank_steps_total") == 6
    assert total(samples, "ticktrace_step_duration_seconds_sum") == pytest.approx(0.12)
    buckets = [
        total(samples, "ticktrace_step_duration_seconds_bucket", le=b) for b in ("0.01", "0.025")
    ]
    assert buckets == [0, 6]
    assert not [s for s in samples if s.name.endswith("_bucket") and "rank" in s.labels]


def test_phases_are_kept_by_rank_and_unfinished_spans_are_not_durations():
    spans = event("forward", 0, 3 * MS), event("all_reduce", 0, 5 * MS, category="collective")
    samples = Harness().feed(
        converted(*spans, event("forward", 0, MS, flags=Flag.UNFINISHED), rank=2)
    )
    phases = [s for s in samples if s.name == "ticktrace_rank_phase_seconds_total"]
    assert {(s.labels["rank"], s.labels["phase"]): s.value for s in phases} == {
        ("2", "forward"): 0.003,
        ("2", "collective"): 0.005,
    }
    assert total(samples, "ticktrace_span_duration_seconds_count", name="forward") == 1


def test_after_a_restart_the_past_gives_totals_and_stays_out_of_histograms():
    harness = Harness()
    harness.feed(steps(0, 3), repeat=True)
    samples = harness.feed(steps(0, 4))
    assert total(samples, "ticktrace_events_total") == 4
    assert total(samples, "ticktrace_step_duration_seconds_count") == 1


def test_a_finished_job_expires_and_a_finished_loader_leaves_its_count_behind():
    harness = Harness()
    harness.feed(steps(0, 1, job="done"), steps(0, 2, stream=2, state=State.FINISHED))
    harness.now += EXPIRY_SECONDS + 1
    samples = harness.feed(steps(0, 3))
    assert {s.labels["training_job"] for s in samples if "training_job" in s.labels} == {"job"}
    assert total(samples, "ticktrace_events_total") == 5
    assert total(samples, "ticktrace_streams") == 1


def test_names_ranks_and_jobs_are_capped_and_the_overflow_is_counted(monkeypatch):
    monkeypatch.setattr(prometheus, "MAX_JOBS", 1)
    monkeypatch.setattr(prometheus, "MAX_RANKS", 1)
    many = converted(*(event(f"name {n}") for n in range(job_metrics.MAX_NAMES + 5)))
    samples = Harness().feed(many, converted(stream=2, rank=1), converted(job="other"))
    assert total(samples, "ticktrace_span_duration_seconds_count", name="(other)") == 5
    overflow = [s for s in samples if s.name == "ticktrace_series_overflow_total"]
    assert {s.labels["limit"]: s.value for s in overflow} == {"jobs": 1, "ranks": 1, "names": 5}


def test_each_job_is_in_one_shard_under_its_own_name():
    jobs = ['quote"', "back\\slash", "new\nline", "é😀", "../x", "a", "b", "c"]
    batches = [steps(0, 1, job=job) for job in jobs]
    shards = [Harness(shard, 2).feed(*batches) for shard in range(2)]
    found = [
        [s.labels["training_job"] for s in one if s.name == "ticktrace_events_total"]
        for one in shards
    ]
    assert all(found)
    assert sorted(found[0] + found[1]) == sorted(jobs)
