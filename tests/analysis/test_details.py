"""A finding's evidence in sentences, and its cost in seconds."""

import io
from dataclasses import replace

from tests.analysis.rules.test_hangs import LOADS, WAITS, found
from tests.golden.test_golden import INCIDENT
from tests.support.timelines import Timeline, report_of
from ticktrace_analysis.incidents import as_recovered, to_finding, to_incidents
from ticktrace_analysis.wording import duration, named_values
from ticktrace_reports import report_text

LATE_LOADER = [
    "It has cost 2.0 s in 40 steps of 150 ms, which is 25% of the job's time.",
    "It is 50 ms behind in such a step.",
    "Its peers wait 50 ms in collectives, and it waits 0.0 ms.",
    "The slow stage is data processing.",
]


def late_loader():
    return Timeline().train(61, lambda step, rank: {"data": 50 * (rank == 2 and step > 20)})


def test_the_costs_sentence_comes_first_then_the_rules_then_the_causes():
    (finding,) = late_loader().findings()
    assert (finding.details, finding.cost_seconds) == (LATE_LOADER, 2.0)


def test_the_report_prints_the_sentences_and_its_json_keeps_the_numbers():
    report = report_of(late_loader().job())
    report_text.show(report, text := io.StringIO())
    assert f"Evidence: {' '.join(LATE_LOADER)} Advice:" in " ".join(text.getvalue().split())
    (finding,) = report.to_dict()["findings"]
    assert (finding["details"], finding["cost_seconds"]) == (LATE_LOADER, 2.0)
    assert (finding["evidence"]["late_ms"], finding["evidence"]["lost_seconds"]) == (50, 2.0)


def test_an_incident_keeps_both():
    job = late_loader().job()
    (incident,) = to_incidents(job.attempt, late_loader().findings(), now_ns=0)
    finding = to_finding(incident)
    assert (finding.details, finding.cost_seconds) == (LATE_LOADER, 2.0)


def test_a_hang_costs_the_time_that_the_job_stood_still():
    (hang,) = found(WAITS, WAITS, LOADS, WAITS)
    assert hang.cost_seconds == 11.1
    assert hang.details == [
        "The job stood still for 11 s, where a step takes 100 ms.",
        "Rank 2 is process 103.",
        "The awaited `all_reduce` is number 5 of the group `world`.",
    ]
    timeline = Timeline().train(60, lambda step, rank: {"data": 50_000 * ((step, rank) == (30, 2))})
    (past,) = timeline.findings()
    assert (past.kind, round(past.cost_seconds)) == ("hang", 50)


def test_a_hang_without_a_culprit_names_no_process():
    (hang,) = found(WAITS, WAITS, WAITS, WAITS)
    assert hang.details
    assert "process" not in " ".join(hang.details)


def test_a_hang_that_is_over_costs_until_it_was_seen_to_be():
    hang = replace(INCIDENT, kind="hang", cost_seconds=11, end_ns=INCIDENT.start_ns + 45 * 10**9)
    assert as_recovered(hang, hang.end_ns).cost_seconds == 45


def test_a_cause_that_only_an_earlier_look_saw_keeps_its_sentence():
    earlier = replace(INCIDENT, cause="stopped", details=["It was late.", "It was stopped."])
    assert INCIDENT.known_as(earlier).details == ["It is late.", "It was stopped."]


def test_numbers_are_rounded_for_reading():
    durations = [duration(ns) for ns in (4e5, 30.74e6, 1.297e9, 1200e9)]
    assert durations == ["0.4 ms", "31 ms", "1.3 s", "1,200 s"]
    values = {"peak_value": 0.35286855697, "shape": [64, 8], "peers": {"max": 1.0}}
    assert named_values(values) == "peak value 0.352869, shape [64, 8] and peers (max 1)"
