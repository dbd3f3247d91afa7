import json

import pytest

from tests.support.deployment import TICKTRACE, eventually, scrape, total
from ticktrace_analysis.live.live_job import LiveJob
from ticktrace_loadgen.hosts import SimulatedHosts
from ticktrace_loadgen.job import SimulatedJob
from ticktrace_loadgen.shape import JobShape, PlantedFault
from ticktrace_processors.convert import convert
from ticktrace_schemas.seen import SeenEvents
from ticktrace_store.table import to_table


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (None, []),
        (PlantedFault.STRAGGLER, [("straggler", [9])]),
        (PlantedFault.STARVATION, [("input_starvation", list(range(11)))]),
        (PlantedFault.SLOWDOWN, [("slowdown", [])]),
        (PlantedFault.HANG, [("hang", [9])]),
        (PlantedFault.DEATH, [("dead", [9])]),
        (PlantedFault.NON_FINITE, [("non_finite", [9])]),
    ],
)
def test_the_live_rules_find_what_is_planted(fault, expected):
    hosts = SimulatedHosts(
        SimulatedJob(JobShape(11, 0.4, 12, 1, fault, 9, 30)), "job", "1", 4, 10**18
    )
    live, seen = LiveJob(to_table), SeenEvents()
    for second in range(1, 30):
        for _, raw in hosts.batches(range(3), second * 10**9, is_last=False):
            live.take(batch := convert(raw), seen.admit(batch), second)
    ((_, findings),) = live.diagnose(second)
    assert [(finding.kind, finding.ranks) for finding in findings] == expected


def test_what_it_says_it_sent_is_stored_with_its_flows(local):
    flags = "--ranks=9", "--spans=10", "--flows=2", "--seconds=30", "--fast", "--fault=straggler"
    told = local.command("loadgen", *flags, "--fault-step=3", "--fault-rank=8").stdout
    assert told.startswith(
        f"Sent {local.count('''kind != 'flow' '''):,} events of 9 ranks over 30 s"
    )
    assert local.count("kind = 'flow'") == local.count("kind = 'flow_end'") > 9 * 2 * 20
    assert local.count("step = 5 AND kind = 'span'") == 9 * 10
    (finding,) = json.loads(local.command("report", "--job=loadgen", "--json").stdout)["findings"]
    assert (finding["ranks"], finding["hosts"], local.jobs()[0]["missing"]) == ([8], ["host-1"], 0)
    assert "run several" in local.command("loadgen", "--spans=1000000", code=2).stderr


@pytest.mark.slow
def test_two_replicas_of_each_worker_share_one_large_job_evenly(on_kafka):
    on_kafka.command("topics", "create", "--partitions=4")
    commands = ("process", "convert"), ("process", "pair"), ("sink", "traces", "--files=none")
    replicas = [[on_kafka.worker(*command) for _ in range(2)] for command in commands]

    def each(metric, count=total):
        return [[count(scrape(worker.url), metric) for worker in pair] for pair in replicas]

    def partitions(samples, metric):
        return sum(sample.name == metric for sample in samples)

    eventually(lambda: each("ticktrace_worker_lag_records", partitions) == [[2, 2]] * 3)
    on_kafka.run([*TICKTRACE, "loadgen", "--ranks=512", "--flows=1", "--seconds=8", "--fast"])
    eventually(lambda: len(list(on_kafka.store.glob("events/*/*.parquet"))) >= 4)
    shares = [min(pair) / sum(pair) for pair in each("ticktrace_worker_events_total")]
    print(f"The lesser replica's share of convert, pair and the trace sink: {shares}")
    assert min(shares) > 0.47
