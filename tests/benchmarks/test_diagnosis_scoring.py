import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import accumulate

import pytest

from benchmarks.diagnosis import records, tables
from benchmarks.diagnosis.faults import FAULTS, LEAK, PARALLELISMS, Fault, draw_case
from benchmarks.diagnosis.records import Measurement, Record
from benchmarks.diagnosis.scoring import Finding, Verdict

GIB = 1024**3
# Four ranks on two hosts, with a container each.
JOB = replace(
    draw_case(0)[0],
    parallelism="ddp",
    replicas=4,
    ranks_per_replica=1,
    hosts=2,
    ranks_per_container=1,
    memory_limit_bytes=2 * GIB,
    steps=20,
)
PIPELINE = replace(JOB, parallelism="pp", replicas=1, ranks_per_replica=4, hosts=4)


def measured(step_seconds):
    return Measurement(list(accumulate(step_seconds, initial=500))[1:], [], [], [GIB] * 4)


def run(name="gc", ranks=(2,), job=JOB, slow_seconds=1.5):
    """Steps of a second, which take longer from step 10 on."""
    fault = Fault(name, ranks, onset=10, aim=0.9, variant=0)
    return Record(
        "ticktrace", job, fault, measured([1] * 10 + [slow_seconds] * 10), measured([1] * 20)
    )


def judged(record, *findings, **options):
    return Verdict(record, list(findings), {record.name}, **options)


def naming(*ranks, **fields):
    return Finding("straggler", list(ranks), **fields)


def test_the_cost_is_the_measured_difference_from_the_onset_on():
    assert run().cost_seconds == 5
    assert run().cost_share == pytest.approx(1 / 3)


def test_start_up_is_no_part_of_the_cost():
    fault = Fault("gc", (2,), onset=0, aim=0.5, variant=0)
    assert (
        Record("ticktrace", JOB, fault, measured([9, 2, 2]), measured([4, 1, 1])).cost_seconds == 2
    )


@pytest.mark.parametrize(
    ("slow_seconds", "band"),
    [
        (0.9, "under 5%"),
        (1.05, "under 5%"),
        (1.06, "5 to 15%"),
        (1.17, "5 to 15%"),
        (1.18, "over 15%"),
    ],
)
def test_a_fault_is_banded_by_what_it_cost_and_not_by_its_aim(slow_seconds, band):
    assert run(slow_seconds=slow_seconds).band == band


@pytest.mark.parametrize(
    ("record", "named", "is_right", "accuses"),
    [
        (run(), [2], True, False),
        (run(), [], False, False),
        (run(), [1], False, True),
        (run(), [2, 3], False, True),
        (run(), [0, 1, 2, 3], False, True),
        (run(ranks=(2, 3)), [2], False, False),
        (run(ranks=(0, 1, 2, 3)), [], True, False),
        (run(ranks=(0, 1, 2, 3)), [0, 1, 2, 3], True, False),
        (run(ranks=(0, 1, 2, 3)), [0, 1], False, True),
        # The only link between two hosts is that of both.
        (run("slow_link", (2, 3)), [], True, False),
        (run("slow_link", (2, 3)), [2, 3], True, False),
        (run("slow_link", (2, 3)), [0, 1, 2, 3], True, False),
        (run("slow_link", (2, 3)), [0, 1], False, True),
        # The last stage talks to one other, and a middle stage to two.
        (run("slow_link", (3,), PIPELINE), [2, 3], True, False),
        (run("slow_link", (3,), PIPELINE), [2], False, True),
        (run("slow_link", (3,), PIPELINE), [], False, False),
        (run("slow_link", (2,), PIPELINE), [2], True, False),
        (run("slow_link", (2,), PIPELINE), [2, 3], False, True),
    ],
)
def test_named_ranks_are_right_or_incomplete_or_innocent(record, named, is_right, accuses):
    verdict = judged(record, naming(*named))
    assert (verdict.has_right_ranks, verdict.accuses_innocent) == (is_right, accuses)


def test_silence_is_not_right_where_there_is_no_culprit():
    verdict = judged(run(ranks=(0, 1, 2, 3)))
    assert not verdict.has_right_ranks
    assert not verdict.has_right_cause
    assert not verdict.has_right_amount


def test_only_the_first_finding_can_be_right_but_any_can_accuse():
    assert not judged(run(), naming(), naming(2, cause="gc")).has_right_ranks
    assert not judged(run(), naming(2), naming(2, cause="gc")).has_right_cause
    verdict = judged(run(), naming(2, cause="gc"), naming(0))
    assert verdict.has_right_ranks
    assert verdict.has_right_cause
    assert verdict.accuses_innocent


def test_a_host_that_is_singled_out_stands_for_its_ranks():
    record = run(ranks=(2, 3))
    assert judged(record, naming(hosts=["node-1"])).has_right_ranks
    assert judged(record, naming(hosts=["node-0"])).accuses_innocent
    assert not judged(record, naming(hosts=["node-0", "node-1"])).accuses_innocent


def test_a_tracer_that_names_one_rank_is_right_with_any_culprit():
    assert judged(run(ranks=(2, 3)), naming(3), one_culprit_will_do=True).has_right_ranks
    assert not judged(run(ranks=(2, 3)), naming(), one_culprit_will_do=True).has_right_ranks


@pytest.mark.parametrize(
    ("costs", "is_right"),
    [([3.7], False), ([3.8], True), ([6.2], True), ([6.3], False), ([3, 2], True), ([5, 5], False)],
)
def test_the_findings_costs_add_up_to_within_a_quarter(costs, is_right):
    findings = [naming(2, cost_seconds=cost) for cost in costs]
    assert judged(run(), *findings).has_right_amount == is_right


def test_a_leak_is_judged_by_its_own_finding_and_its_time_to_the_limit():
    record = replace(run(LEAK, slow_seconds=1), leak_bytes=GIB // 128)
    assert (record.band, record.seconds_to_limit) == ("leaks", 128)
    verdict = judged(record, naming(), Finding(LEAK, [2], seconds_to_limit=110))
    assert verdict.has_right_ranks
    assert verdict.has_right_amount
    assert not judged(record, Finding(LEAK, [2], seconds_to_limit=90)).has_right_amount
    assert not judged(record, naming(2)).has_right_ranks


def test_misses_and_failures_are_printed_with_their_seeds(capsys):
    healthy = Record("ticktrace", replace(JOB, seed=7), measurement=measured([1] * 20))
    right = judged(run(job=replace(JOB, seed=8)), naming(2, cause="gc", cost_seconds=5))
    wrong = judged(run(job=replace(JOB, seed=9)), naming(1, cause="gc", summary="rank 1 is late"))
    failed = Record("ticktrace", replace(JOB, seed=10), failure="it exited with 1")
    tables.print_scores([judged(healthy, naming(0)), right, wrong], [failed])
    text = capsys.readouterr().out
    assert [seed for seed in range(7, 11) if f"seed {seed}," in text] == [7, 9, 10]
    assert "wrong: an innocent rank, ranks, cost\n" in text
    assert "rank 1 is late" in text
    totals = [line.split()[1:] for line in text.splitlines() if line.startswith("all ")]
    assert totals == [["2", "1", "2", "1", "1"], ["1", "1"]]


def test_a_kept_record_reads_as_it_was(tmp_path):
    assert records.load(tmp_path) is None
    run().save(tmp_path)
    assert records.load(tmp_path) == run()
    assert json.loads((tmp_path / "truth.json").read_text())["cost"]["seconds"] == 5


def test_sixty_seeds_have_every_fault_and_parallelism_and_repeat():
    cases = [draw_case(seed) for seed in range(1000, 1060)]
    assert cases == [draw_case(seed) for seed in range(1000, 1060)]
    names = Counter(fault.name for _, faults in cases for fault in faults)
    assert all(names[name] >= 7 for name in FAULTS)
    assert {job.parallelism for job, _ in cases} == set(PARALLELISMS)
    assert {min(job.workers for job, _ in cases), max(job.workers for job, _ in cases)} == {0, 8}


def test_the_benchmark_imports_nothing_of_the_product(pytestconfig):
    script = "import sys, benchmarks.diagnosis.__main__; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath)
    assert b"benchmarks.diagnosis.scoring" in modules.split()
    assert not [name for name in modules.split() if name.startswith(b"ticktrace")]
