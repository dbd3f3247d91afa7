from dataclasses import replace

import numpy as np
import pytest

from tests.support.batches import converted, event
from tests.support.deployment import eventually, scrape, total
from tests.support.summaries import summaries
from tests.support.timelines import collective, span, started, wait
from ticktrace_cli.workers import wiring
from ticktrace_cli.workers.group import WorkerGroup
from ticktrace_cli.workers.metrics_server import listening
from ticktrace_processors.summarize import Summarize
from ticktrace_schemas import metrics
from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.rows import EventFlag, EventKind, StreamRole, StreamState
from ticktrace_schemas.stage import Delivery
from ticktrace_sinks import job_metrics, prometheus, totals
from ticktrace_sinks.prometheus import EXPIRY_SECONDS, PrometheusSink
from ticktrace_transport import worker
from ticktrace_transport.embedded import EmbeddedLog

MS = 10**6


class Harness:
    def __init__(self, *sharding):
        self.now = 1000.0
        self.sink = PrometheusSink(*sharding, clock=lambda: self.now)
        self.sink.is_active = True
        self.summarize = Summarize(1)
        self.incidents = []

    def feed(self, *batches, is_repeat=False):
        time_ms = int(self.now * 1000)
        for batch in batches:
            made = summaries(self.summarize, batch)
            self.sink.process([Delivery(0, 0, time_ms, each, is_repeat) for each in made])
        self.incidents += [output.message for output in self.sink.poll()]
        with listening("127.0.0.1", 0, self.sink.samples, {}) as port:
            return scrape(f"http://127.0.0.1:{port}")


def steps(first, last, **about):
    made = (event("step", n * 20 * MS, (n + 1) * 20 * MS, step=n) for n in range(first, last))
    return converted(*made, first=first, **{"role": StreamRole.TRAINER} | about)


def test_a_resend_counts_once_and_totals_follow_the_streams_own_counts():
    samples = Harness().feed(steps(0, 3), steps(0, 5), steps(90, 91, dropped=7), steps(0, 3))
    assert total(samples, "ticktrace_events_total", training_job="job", rank="0") == 91
    assert total(samples, "ticktrace_events_dropped_total") == 7
    assert total(samples, "ticktrace_rank_steps_total") == 5  # Step 90 may lack events.
    assert total(samples, "ticktrace_step_duration_seconds_sum") == pytest.approx(0.1)
    buckets = [
        total(samples, "ticktrace_step_duration_seconds_bucket", le=b) for b in ("0.01", "0.025")
    ]
    assert buckets == [0, 5]
    assert not [s for s in samples if s.name.endswith("_bucket") and "rank" in s.labels]


def test_phases_are_kept_by_rank_and_unfinished_spans_are_not_durations():
    spans = event("forward", 0, 3 * MS), event("all_reduce", 0, 5 * MS, category="collective")
    samples = Harness().feed(
        converted(*spans, event("forward", 0, MS, flags=EventFlag.UNFINISHED), rank=2)
    )
    phases = [s for s in samples if s.name == "ticktrace_rank_phase_seconds_total"]
    assert {(s.labels["rank"], s.labels["phase"]): s.value for s in phases} == {
        ("2", "forward"): 0.003,
        ("2", "collective"): 0.005,
    }
    assert total(samples, "ticktrace_span_duration_seconds_count", name="forward") == 1


def test_after_a_restart_the_past_gives_totals_and_stays_out_of_histograms():
    harness = Harness()
    harness.feed(steps(0, 3), is_repeat=True)
    samples = harness.feed(steps(0, 4))
    assert total(samples, "ticktrace_events_total") == 4
    assert total(samples, "ticktrace_step_duration_seconds_count") == 1


def test_a_finished_job_expires_and_a_finished_loader_leaves_its_count_behind():
    harness = Harness()
    harness.feed(steps(0, 1, job="done"), steps(0, 2, stream=2, state=StreamState.FINISHED))
    harness.now += EXPIRY_SECONDS + 1
    samples = harness.feed(steps(0, 3))
    assert {s.labels["training_job"] for s in samples if "training_job" in s.labels} == {"job"}
    assert total(samples, "ticktrace_events_total") == 5
    assert total(samples, "ticktrace_streams") == 1


def test_names_streams_ranks_and_jobs_are_capped_and_the_overflow_is_counted(monkeypatch):
    monkeypatch.setattr(prometheus, "MAX_JOBS", 1)
    monkeypatch.setattr(prometheus, "MAX_RANKS", 1)
    monkeypatch.setattr(totals, "MAX_STREAMS", 1)
    many = converted(*(event(f"name {n}") for n in range(job_metrics.MAX_NAMES + 5)))
    samples = Harness().feed(
        many, converted(stream=2, rank=1), converted(job="other"), converted(stream=3)
    )
    assert total(samples, "ticktrace_span_duration_seconds_count", name="(other)") == 5
    overflow = [s for s in samples if s.name == "ticktrace_series_overflow_total"]
    counts = {s.labels["limit"]: s.value for s in overflow}
    assert counts == {"jobs": 1, "attempts": 0, "ranks": 1, "streams": 1, "names": 5}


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


def series(samples, metric="ticktrace_events_total"):
    return {(s.labels["rank"], s.labels["since"]): s.value for s in samples if s.name == metric}


def test_a_total_that_falls_or_leaps_is_another_series_so_that_no_rate_counts_it_again():
    first = Harness()
    (before,) = series(first.feed(steps(0, 9), steps(0, 5, stream=2, state=StreamState.FINISHED)))
    assert series(first.feed(steps(9, 10), steps(0, 2, stream=3))) == {before: 17}
    restarted = Harness()
    restarted.now += 60
    ((after, count),) = series(restarted.feed(steps(9, 10), is_repeat=True)).items()
    assert (after != before, count) == (True, 10)
    ((late, count),) = series(restarted.feed(steps(2, 3, stream=3))).items()
    assert (late not in (before, after), count) == (True, 13)


def test_after_a_restart_old_events_and_flows_that_come_again_stay_out_of_histograms():
    def flow(index, end_ns):
        batch = converted(event("f", end_ns), first=index, state=StreamState.UNREPORTED)
        return replace(batch, events=batch.events.replace(kind=np.array([EventKind.FLOW])))

    harness = Harness()
    harness.feed(flow(1, 999), steps(50, 60), is_repeat=True)
    harness.summarize = Summarize(1)
    samples = harness.feed(steps(0, 61), flow(0, 998), flow(1, 999), flow(2, 1001), flow(2, 1001))
    assert total(samples, "ticktrace_step_duration_seconds_count") == 1
    assert total(samples, "ticktrace_flow_latency_seconds_count") == 1


def test_an_ended_process_that_is_sent_again_much_later_counts_once():
    harness, loader = Harness(), steps(0, 2, stream=2, state=StreamState.FINISHED)
    harness.feed(loader)
    harness.now += EXPIRY_SECONDS + 1
    harness.feed(steps(0, 3))
    samples = harness.feed(loader)
    assert total(samples, "ticktrace_events_total") == 5
    assert total(samples, "ticktrace_rank_steps_total") == 5


def test_a_rank_that_has_gone_silent_loses_its_series_while_its_job_goes_on():
    harness = Harness()
    harness.feed(steps(0, 1), steps(0, 1, stream=2, rank=1), steps(0, 1, stream=3))
    harness.now += EXPIRY_SECONDS + 1
    samples = harness.feed(steps(1, 2))
    assert {s.labels["rank"] for s in samples if "rank" in s.labels} == {"0"}
    assert total(samples, "ticktrace_streams", state="running") == 1


def test_events_that_were_lost_on_the_way_are_missing_until_they_come():
    harness = Harness()
    samples = harness.feed(steps(0, 2), steps(5, 6), converted(events=10))
    assert total(samples, "ticktrace_events_missing") == 7
    assert total(harness.feed(steps(2, 5)), "ticktrace_events_missing") == 4


def test_the_histograms_of_all_jobs_together_are_capped(monkeypatch):
    monkeypatch.setattr(job_metrics, "MAX_HISTOGRAMS", 2)
    samples = Harness().feed(*(converted(event("a"), event("b"), job=job) for job in "xy"))
    found = [s.labels for s in samples if s.name == "ticktrace_span_duration_seconds_count"]
    assert sorted(one["training_job"] + one["name"] for one in found) == ["xa", "xb", "y(other)"]


def test_of_two_sinks_for_one_shard_one_serves_its_series_and_the_other_takes_over(either):
    either.command("topics", "create", "--partitions", "2")
    servers = [either.worker("serve"), either.worker("serve")]
    either.run(either.script("for _ in range(7): ticktrace.mark('m')"))

    def totals_of(workers):
        return [total(scrape(worker.url), "ticktrace_events_total") for worker in workers]

    eventually(lambda: sorted(totals_of(servers)) == [0, 7])
    servers.pop(totals_of(servers).index(7)).kill()
    assert eventually(lambda: totals_of(servers)[0]) == 7


def test_a_sink_that_is_cut_off_from_the_log_stops_serving(local, monkeypatch):
    def away(log, topic):
        raise RetryLater("away")

    def is_active():
        return any(sample.metric == metrics.ACTIVE and sample.value for sample in crew.samples())

    monkeypatch.setattr(worker, "_ACTIVE_SECONDS", 0.5)
    (crew := WorkerGroup([wiring.prometheus_sink(local.settings)])).start()
    eventually(is_active)
    monkeypatch.setattr(EmbeddedLog, "end_offsets", away)
    assert eventually(lambda: not is_active())
    crew.finish()


def test_a_steps_time_includes_the_pause_before_it():
    spans = span("step", 0, 10, 0), span("checkpoint", 10, 40), span("step", 40, 50, 1)
    trainer = {"role": StreamRole.TRAINER}
    samples = Harness().feed(
        converted(*spans[:2], **trainer), converted(spans[2], first=2, **trainer)
    )
    for name in ("ticktrace_rank_step_seconds_total", "ticktrace_step_duration_seconds_sum"):
        assert total(samples, name) == pytest.approx(0.05)


def test_a_ranks_time_in_collectives_is_the_time_that_they_block_it():
    for_worker = span("wait for worker", 70, 90, 0, category="wait")
    spans = started(0, 50, 0, 0), wait(47, 50, 0, 0), collective(60, 64, 0, 1), for_worker
    samples = Harness().feed(converted(*spans))
    blocked = total(samples, "ticktrace_rank_phase_seconds_total", phase="collective")
    assert blocked == pytest.approx(0.007)
