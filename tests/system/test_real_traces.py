"""Traces from other tools, against counts that were made independently."""

import gzip
import json
import shutil
import sys
from collections import Counter

import pytest

from tests.support.traces import assert_nested, load_trace
from ticktrace_query import Traces

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# Starts are reused or there are `t` steps, so every end makes a flow, not every key.
MORE_FLOWS = {
    "chrome/flow.json.gz": 886,
    "chrome/flow_simple.json": 3,
    "tensorflow/tf1-gpu-5-runs.json.gz": 69,
}


# One from each tool, and the odd ones.
SAMPLE = (
    "kineto-nccl/rank-0.json.gz",
    "ascend/trace_view.json.gz",
    "jax/cpu-train.json.gz",
    "chrome/nestable_async.json",
    "chrome/x_event_trace.json.gz",
    *MORE_FLOWS,
)


@pytest.fixture
def expected(real_traces):
    return json.loads((real_traces / "expected.json").read_text())


def test_real_traces_keep_their_spans_and_flows_and_import_only_once(either, real_traces, expected):
    if either.settings.brokers:
        either.command("topics", "create", "--partitions", "3")
        either.worker("serve", "--files", "none")
        expected = {name: expected[name] for name in SAMPLE[:4]}
    for name, counts in expected.items():
        either.command("import", "--job", name, "--wait", "--files", "none", real_traces / name)
        trace = either.export(name)

        (stored,) = either.query(
            "SELECT count(*) FILTER (plain) AS spans, count(*) FILTER (NOT plain) AS extra,"
            " coalesce(sum(duration_ns) FILTER (plain), 0) AS ns, sum(duration_ns) AS all_ns"
            " FROM (SELECT *, flags = 0 AS plain FROM events)"
            f" WHERE job = '{name}' AND kind = 'span'"
        )
        assert (stored["spans"], stored["ns"]) == (counts["spans"], counts["span_ns_total"]), name
        notes = counts["notes"]
        assert stored["extra"] <= notes.get("async_events", 0) + notes.get("unclosed_B", 0), name
        spans = trace.phase("X")
        assert len(spans) == stored["spans"] + stored["extra"], name
        assert sum(span["dur"] for span in spans) * 1000 == stored["all_ns"], name
        assert_nested(trace)
        first = either.query(f"SELECT min(start_ns) AS ns FROM events WHERE job = '{name}'")[0][
            "ns"
        ]
        assert first == counts["first_ts_ns"] + counts["base_time_ns"], name

        starts, ends = (Counter(event["id"] for event in trace.phase(phase)) for phase in "sf")
        assert starts == ends, name
        assert len(starts) == starts.total() == MORE_FLOWS.get(name, counts["flow_keys_paired"]), (
            name
        )

    before = either.count()
    for name in SAMPLE[:4]:
        either.command("import", "--job", name, "--wait", "--files", "none", real_traces / name)
    assert either.count() == before


def test_perfetto_finds_the_slices_and_flows_in_both_formats(local, real_traces, perfetto):
    for name in SAMPLE:
        local.command("import", "--job", name, "--files", "none", real_traces / name)
        local.command("export", "--job", name, "-o", "trace.json.gz")
        local.command("export", "--job", name, "-o", "trace.pftrace")
        trace = load_trace(local.folder / "trace.json.gz")
        started = {event["id"]: event["ts"] for event in trace.phase("s")}
        forwards = sum(event["ts"] >= started[event["id"]] for event in trace.phase("f"))
        slices = len(trace.phase("X")) + len(trace.phase("i"))
        ns = sum(span["dur"] for span in trace.phase("X")) * 1000

        for file in ("trace.json.gz", "trace.pftrace"):
            found = perfetto.query(
                local.folder / file,
                "select count(*) as slices, sum(dur) as ns from slice",
                "select count(*) as flows from flow",
                "select count(*) as counters from counter",
            )
            assert found == [
                [{"slices": slices, "ns": ns}],
                [{"flows": forwards}],
                [{"counters": len(trace.phase("C"))}],
            ], (name, file)


def diagnosed(deployment, job, path):
    deployment.command("import", "--files=none", "--job", job, path)
    findings = json.loads(deployment.command("report", "--json", "--job", job).stdout)["findings"]
    return [(finding["kind"], finding["ranks"]) for finding in findings]


@pytest.mark.parametrize(
    ("name", "kind", "culprits"), [("AR", "straggler", [0]), ("ST", "stage_imbalance", [6, 7])]
)
def test_the_straggler_study_gets_its_authors_causes_and_costs(
    local, real_traces, name, kind, culprits
):
    converter = real_traces.parents[1] / "tools" / "straggler_to_chrome.py"
    source = real_traces / "straggler" / f"trace-{name}.parquet"
    shuffled = json.loads(local.run([sys.executable, converter, source, "ranks", 11]).stdout)
    expected = sorted(shuffled[str(rank)] for rank in culprits)
    assert (diagnosed(local, name, "ranks"), expected != culprits) == ([(kind, expected)], True)

    (finding,) = json.loads(local.command("report", "--json", "--job", name).stdout)["findings"]
    authors = json.loads(gzip.decompress(source.with_name(f"result-{name}.json.gz").read_bytes()))
    lost_share = 1 - 1 / authors["blocking_slowdown"]
    assert finding["evidence"]["share_of_job"] == pytest.approx(lost_share, rel=0.15)


def test_traces_of_pytorchs_profiler_get_their_known_causes(local, real_traces):
    expected = {
        "kineto-resnet50/workers-0.json.gz": [("input_starvation", [0])],
        "kineto-resnet50/workers-4.json.gz": [],
        "ddp-gloo-stall": [("straggler", [1])],
        "kineto-2-of-128-ranks": [],
        "chrome/flow_simple.json": [],
    }
    assert {name: diagnosed(local, name, real_traces / name) for name in expected} == expected


def test_a_trace_without_profiler_steps_gets_them_from_its_optimizer(local, real_traces):
    path = real_traces.with_name("more-traces") / "kineto-resnet18-no-step-marks.json.gz"
    updates = [
        event["ts"] + event["dur"]
        for event in load_trace(path).phase("X", "Optimizer.step#SGD.step")
        if event["cat"] == "user_annotation"
    ]
    local.command("import", "--files=none", "--job=j", path)
    report = json.loads(local.command("report", "--json", "--job=j").stdout)
    later_steps_ms = float(max(updates) - min(updates)) / 4 / 1000
    assert report["step_range"] == [0, 4]
    assert report["by_rank"][0]["mean_ms"]["step"] == pytest.approx(later_steps_ms, abs=0.01)


def test_a_real_xplane_file_is_known_by_its_content(local, real_traces):
    path = real_traces.with_name("more-traces") / "jax-conv.xplane.pb"
    (local.folder / "profile").symlink_to(path)
    assert "is an XPlane profile" in local.command("import", "--job=j", "profile", code=2).stderr


@pytest.mark.parametrize("name", ["ddp-gloo-stall", "kineto-2-of-128-ranks", "kineto-nccl"])
def test_the_steps_that_an_import_stores_are_those_that_its_events_give(local, real_traces, name):
    local.command("import", "--job", "job", "--files", "none", real_traces / name)
    stored = Traces(local.settings).job("job").steps().to_pylist()
    for table in ("steps", "evidence"):
        shutil.rmtree(local.store / table)
    assert stored == Traces(local.settings).job("job").steps().to_pylist() != []
