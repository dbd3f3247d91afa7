"""The files of Ascend's and MindSpore's tools give the values that their sources list."""

import csv
import gzip
import json
import re
from collections import Counter
from decimal import Decimal
from fractions import Fraction

import pytest

from devtools.broker import TOOLS
from tests.conftest import require
from tests.support.ascend import ZERO_TICK, op
from tests.support.traces import load_trace

pytestmark = pytest.mark.slow


@pytest.fixture
def data(real_traces):
    return real_traces.with_name("ascend")


def ns(microseconds):
    return round(Decimal(str(microseconds)) * 1000)


def original(path):
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return json.loads(text, parse_float=Decimal)


def rows(local, where="true"):
    return local.query(f"SELECT * FROM events WHERE {where} ORDER BY rank, step, index")


def report(local, *paths):
    local.command("import", "--job=j", "--parallel=1", "--files=none", *paths)
    return json.loads(local.command("report", "--job=j", "--json").stdout)


def test_raw_counters_give_every_slice_and_flow_of_mindspores_own_trace(local, data, perfetto):
    folder = data / "op-range-x86"
    local.command("import", "--job=j", folder / "FRAMEWORK")
    expected, spans = original(folder / "expected_trace_view.json"), rows(local, "kind = 'span'")
    assert Counter(
        (s["name"], s["pid"], s["tid"], s["start_ns"], s["duration_ns"]) for s in spans
    ) == Counter(
        (e["name"], e["pid"], e["tid"], ns(e["ts"]), ns(e["dur"]))
        for e in expected
        if e["ph"] == "X"
    )
    points = {(e["id"], e["ph"]): (e["tid"], ns(e["ts"])) for e in expected if e["ph"] in "sf"}
    drawn = {(key, *points[key, "s"], *points[key, "f"]) for key, _ in points}
    flows = {
        (
            json.loads(f["args"])["key"],
            f["peer_tid"],
            f["start_ns"],
            f["tid"],
            f["start_ns"] + f["duration_ns"],
        )
        for f in rows(local, "kind = 'flow'")
    }
    assert (len(spans), len(drawn), drawn <= flows) == (1288, 103, True)
    repeated = flows - drawn
    assert Counter(Counter(key for key, *_ in repeated).values()) == {2: 16}
    assert len({(key, start) for key, _, start, _, _ in repeated}) == 32
    assert {(s["process"], s["process_order"], s["thread"], s["thread_order"]) for s in spans} == {
        ("MindSpore (CPU)", 1, f"Thread {tid}", tid) for tid in (8507, 8519, 8520, 8527)
    }
    local.command("export", "--job=j", "-o", "trace.pftrace")
    assert perfetto.query(local.folder / "trace.pftrace", "select count(*) n from flow") == [
        [{"n": 135}]
    ]


def test_a_cluster_folder_keeps_its_ranks_flows_names_and_order(local, data):
    names = ["rank0", "rank1", "advisor"]
    for rank, name in enumerate(names):
        profile = local.folder / "a cluster" / f"node-{rank}_1_2_ascend_pt"
        (profile / "ASCEND_PROFILER_OUTPUT").mkdir(parents=True)
        (profile / f"profiler_info_{rank}.json").write_text("{}")
        path = data / "npu-trace" / f"{name}_trace_view.json.gz"
        (profile / "ASCEND_PROFILER_OUTPUT" / "trace_view.json.gz").symlink_to(path)
    assert local.command("import", "--job=j", "--files=none", "a cluster").stderr == ""
    usual = {"HostToDevice": 215, "async_npu": 210, "async_task_queue": 159, "fwdbwd": 27}
    advisor = {"HostToDevice": 274, "async_npu": 274, "async_task_queue": 148, "fwdbwd": 17}
    for rank, (spans, flows) in enumerate([(4384, usual), (4385, usual), (2212, advisor)]):
        own, events = (
            rows(local, f"rank = {rank}"),
            original(data / "npu-trace" / f"{names[rank]}_trace_view.json.gz"),
        )
        assert Counter(row["category"] for row in own if row["kind"] == "flow") == flows
        found = Counter(
            (r["name"], r["start_ns"], r["duration_ns"]) for r in own if r["kind"] == "span"
        )
        assert found == Counter(
            (e["name"], ns(e["ts"]), ns(e["dur"])) for e in events if e["ph"] == "X"
        )
        counters = sum(len(event["args"]) for event in events if event["ph"] == "C")
        assert (found.total(), sum(row["kind"] == "counter" for row in own)) == (spans, counters)
        told = {
            (e["name"], int(e["pid"]), e["tid"] if "thread" in e["name"] else None): value
            for e in events
            if e["ph"] == "M"
            for value in e["args"].values()
        }
        for row in own:
            assert row["host"] == f"node-{rank}"
            assert row["process"].startswith(told.get(("process_name", row["pid"], None), ""))
            assert row["process_order"] == told.get(("process_sort_index", row["pid"], None), 0)
            assert row["thread"] == told.get(("thread_name", row["pid"], row["tid"]), row["thread"])


def test_exposed_communication_is_that_of_ascends_own_table(local, real_traces):
    folder = real_traces.with_name("more-traces") / "ascend-2-ranks"
    expected = []
    for table in sorted(folder.glob("*/*/step_trace_time.csv")):
        (row,) = csv.DictReader(table.read_text().splitlines())
        expected.append(float(row["Communication(Not Overlapped)"]) / 1000)
    means = [rank["mean_ms"] for rank in report(local, folder)["by_rank"]]
    exposed = [mean["wait"] + mean["transfer"] for mean in means]
    assert (len(exposed), exposed) == (2, pytest.approx(expected, abs=0.02))


def test_msprofs_timelines_are_put_on_the_wall_clock(local, data):
    local.command("import", "--job=j", "--parallel=1", data / "msprof-2023")
    events = [e for p in (data / "msprof-2023").glob("*_0_2_1.json*") for e in original(p)]
    starts = sorted(ns(e["ts"]) + 1692283444393918370 for e in events if e["ph"] == "X")
    assert sorted(row["start_ns"] for row in rows(local, "kind = 'span'")) == starts
    assert (len(starts), local.count("kind = 'flow'")) == (1049 + 40, 1 + 10)


def test_the_cpu_profilers_trace_is_within_a_microsecond_of_its_own_counts(local, data):
    local.command("import", "--job=j", data / "cpu-profiler")
    text = (data / "cpu-profiler" / "cpu_op_execute_timestamp_0.txt").read_text()
    exact = sorted(map(int, re.findall(r"(\d{19}),", text)))
    found = sorted(row["start_ns"] for row in rows(local, "process LIKE 'CPU OP%'"))
    assert max(abs(a - b) for a, b in zip(found, exact, strict=True)) < 1000
    assert local.count() == local.count("kind = 'span'") == 109


@pytest.mark.parametrize(
    ("name", "cause"),
    [("legacy", "no [Host] section"), ("zero-anchor", '"clock_monotonic_raw" is "0"')],
)
def test_odd_calibrations_are_refused_alone_and_for_their_ranges(local, data, name, cause):
    assert cause in local.command("import", "--job=j", data / "clock-odd" / name, code=2).stderr
    (local.folder / "host").symlink_to(data / "clock-odd" / name)
    (local.folder / "ranges").write_bytes(op(1, 2))
    assert cause in local.command("import", "--job=j", "ranges", code=2).stderr


@pytest.mark.parametrize(
    ("name", "queue", "get_ms", "usage", "bottleneck", "cpu", "finding"),
    [
        ("fixture", (1, 0, 1), 0, [0.0156, 0, 0, 0], "ImageFolderOp_3", 90, "critical"),
        ("slow-map", (40, 0, 40), 37.25, [0, 0, 0.8971], "MapOp_1", 88, "critical"),
        ("slow-consumer", (1, 16, 40), 0.6, [0.8403, 0.3403, 0.2465], "GeneratorOp_2", 83, None),
    ],
)
@pytest.mark.parametrize("left_out", ["pipeline_profiling", "pipeline_raw"])
def test_minddata_gives_mindinsights_answers(
    local, data, name, queue, get_ms, usage, bottleneck, cpu, finding, left_out
):
    (folder := local.folder / "in").mkdir()
    for path in (data / f"minddata-{name}").iterdir():
        if left_out not in path.name:
            (folder / path.name).symlink_to(path)
    found = report(local, folder)
    (pipeline,) = found["input_pipelines"]
    assert (*pipeline["queues"]["host"].values(), pipeline["mean_get_ms"]) == (*queue, get_ms)
    assert [operator["queue_usage"] for operator in pipeline["operators"]] == usage
    assert (pipeline["bottlenecks"], pipeline["cpu_busy_percent"]) == ([bottleneck], cpu)
    assert pipeline["stage"] == ("data processing" if finding else "the trainer")
    told = [
        (f["kind"], f["severity"], f["evidence"]["cpu_busy_percent"]) for f in found["findings"]
    ]
    assert told == [
        ("input_starvation", finding, cpu) if finding else ("cpu_saturation", "warning", cpu)
    ]
    if name == "fixture":
        assert pipeline["queues"]["device"] == {"empty": 0, "full": 0, "total": 3}
        assert [row["duration_ns"] for row in rows(local, "name = 'GetNext'")] == [1000, 0, 1000]


def test_msprobes_dumps_give_their_entries_values_and_stacks(local, data):
    assert report(local, data / "msprobe-resnet")["findings"] == []
    first = rows(local)[0]
    about = json.loads(first["args"])
    assert (first["step"], about["shape"], about["max"]) == (0, [32, 3, 224, 224], 1.0)
    assert (first["value"], about["stack"][0].split()[0]) == (1267.74462890625, "api_function")
    tiny = data / "msprobe-tiny"
    for job, path in {
        "ms": data / "msprobe-mindspore",
        **{p.name: p for p in tiny.iterdir()},
    }.items():
        local.command("import", "--job", job, "--files=none", path)

    def entries(where):
        names = {row["name"] for row in rows(local, where)}
        return {re.sub(r"\.(input|output|parameters|weight|bias)(\.\w+)*$", "", n) for n in names}

    for step in (0, 1):
        keys = original(data / "msprobe-resnet" / f"step{step}" / "dump.json.gz")["data"].keys()
        names = [row["name"] for row in rows(local, f"job = 'j' AND step = {step}")]
        assert (len(keys), [k for k in keys if not any(n.startswith(f"{k}.") for n in names)]) == (
            760,
            [],
        )
    assert (len(entries("job = 'ms'")), len(entries("job = 'ms' AND args LIKE '%stack%'"))) == (
        13,
        10,
    )
    values = {"max": 5, "min": 0, "mean": 2.5, "norm": pytest.approx(7.416198), "shape": [2, 3]}
    for job, checksum in (("statistics", None), ("md5", "91e79017"), ("debug", "91e79017")):
        about = json.loads(rows(local, f"job = '{job}'")[0]["args"])
        assert ({key: about[key] for key in values}, about.get("crc32")) == (values, checksum)
    assert "cbce6c3e" in rows(local, "job = 'md5' AND name LIKE '%forward.0.output.0'")[0]["args"]
    assert "probes that both have agree" in local.command("compare", "md5", "statistics").stdout


CONVERT = """
import json, sys
from mindspore.profiler.analysis.time_converter import TimeConverter
freq, cntvct, localtime_diff, ticks = json.load(open(sys.argv[1]))
TimeConverter.init_parameters(freq, cntvct, localtime_diff)
print(json.dumps([int(TimeConverter.convert_syscnt_to_timestamp_us(t) * 1000) for t in ticks]))
"""


@pytest.mark.parametrize("megahertz", ["2445.405920", "100.000000"])
def test_times_equal_those_of_mindspores_converter_and_the_exact_fraction(local, data, megahertz):
    python = TOOLS / "mindspore" / "bin" / "python"
    require(python.exists(), "MindSpore (devtools/install mindspore)")
    (host := local.folder / "host").mkdir()
    for path in (data / "op-range-x86" / "host").iterdir():
        (host / path.name).write_text(path.read_text().replace("2445.405920", megahertz))
    cntvct, localtime_diff = 3099590845910, 1798199007215130258
    deltas = [3**power + n for power in range(1, 35) for n in range(30)]
    ticks = [cntvct + delta for delta in deltas]
    (local.folder / "ranges").write_bytes(b"".join(op(*[t - ZERO_TICK] * 2) for t in ticks))
    local.command("import", "--job=j", "--files=none", "ranges")
    ours = [row["start_ns"] for row in rows(local)]
    assert ours == [round(localtime_diff + d * 1000 / Fraction(megahertz)) for d in deltas]

    (local.folder / "given").write_text(
        json.dumps([float(megahertz), cntvct, localtime_diff, ticks])
    )
    theirs = json.loads(local.run([python, "-c", CONVERT, "given"]).stdout.splitlines()[-1])
    errors = [(a - localtime_diff, abs(a - b)) for a, b in zip(ours, theirs, strict=True)]
    # A double has 53 bits: its quotient is within half a nanosecond for 13 days.
    assert max(error for elapsed, error in errors if elapsed < 1 << 50) <= 1
    assert max(error for elapsed, error in errors if elapsed < 1 << 36) == 0


BREAKDOWN = """
import sys
from hta.trace_analysis import TraceAnalysis
for folder in sys.argv[1:]:
    found = TraceAnalysis(trace_dir=folder).get_temporal_breakdown(visualize=False)
    print("=", found.sort_values("rank").to_json(orient="records"))
"""


@pytest.mark.parametrize("name", ["kineto-2-of-128-ranks", "kineto-nccl"])
def test_holistic_trace_analysis_reads_an_export_as_it_reads_the_original(local, real_traces, name):
    python = TOOLS / "hta" / "bin" / "python"
    require(python.exists(), "Holistic Trace Analysis (devtools/install hta)")
    local.command("import", "--job=j", "--parallel=1", "--files=none", real_traces / name)
    local.command("export", "--job=j", "--per-rank=out")
    printed = local.run([python, "-c", BREAKDOWN, real_traces / name, "out"]).stdout
    theirs, ours = (json.loads(line[1:]) for line in printed.splitlines() if line.startswith("="))
    assert (ours, len(ours)) == (theirs, len(list((real_traces / name).iterdir())))
    assert all(rank["compute_time(us)"] > 0 for rank in ours)
    assert load_trace(local.folder / "out" / "rank-0.json.gz")["distributedInfo"] == {"rank": 0}
