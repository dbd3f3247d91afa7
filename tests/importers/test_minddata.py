import json
import re

import pytest

from tests.importers.test_chrome import brief
from tests.support.ascend import cpu, pipeline, queue
from ticktrace_schemas.errors import BadInput

TABLE = """\
op_id,op_type,num_workers,output_queue_size,output_queue_length,sample_interval,children_id
0,BatchOp,2,"[1, 1]",10,50,[1]
1,MapOp,2,"[2, 2]",10,50,[2]
2,GeneratorOp,2,"[9, 9]",10,50,
"""
GET_NEXT = "Other_op 1 2 3\nGetNext_dequeue_wait 5 6 {}\n"


def report(local, **files):
    for name, text in files.items():
        (local.folder / "in").mkdir(exist_ok=True)
        (local.folder / "in" / name.replace("__", ".")).write_text(text)
    local.command("import", "--job=j", "--parallel=1", "in")
    return json.loads(local.command("report", "--job=j", "--json").stdout)


def test_each_rank_is_judged_by_mindinsights_thresholds(local):
    found = report(
        local,
        device_queue_profiling_0__txt=queue([0] * 3 + [4] * 7),
        pipeline_profiling_0__json=pipeline(0, 8, 8),
        minddata_cpu_utilization_0__json=cpu(100, 100, 19, 19),
        device_queue_profiling_1__txt=queue([0] * 4 + [1] * 6),
        pipeline_profiling_1__json=pipeline(9, 2, 9),
        minddata_cpu_utilization_1__json=cpu(0, 0, 20, 20),
    )
    assert [
        (p["stage"], p["bottlenecks"], p["cpu_busy_percent"]) for p in found["input_pipelines"]
    ] == [
        ("the trainer", [], 81),
        ("data processing", ["MapOp_1"], 80),
    ]
    assert found["input_pipelines"][0]["queues"] == {"host": {"empty": 3, "full": 7, "total": 10}}
    assert sorted(brief(found["findings"], "kind", "severity", "ranks")) == [
        ("cpu_saturation", "warning", [0]),
        ("input_starvation", "warning", [1]),
    ]
    (advice,) = (f["advice"] for f in found["findings"] if f["ranks"] == [1])
    assert advice.startswith("The pipeline is held up by MapOp_1. Give the loader more workers")


@pytest.mark.parametrize(
    ("sizes", "on_device", "expected"),
    [
        ([0] * 8 + [1] * 2, 1, [("critical", "data processing")]),
        ([0] * 7 + [1] * 3, 1, [("warning", "data processing")]),
        ([1] * 10, 0, [("warning", "data transmission")]),
        ([1] * 10, 1, []),
    ],
)
def test_the_queues_name_the_stage(local, sizes, on_device, expected):
    get_next = GET_NEXT.format(on_device) + GET_NEXT.format(1) * 9
    found = report(local, queue__txt=queue(sizes), aicpu__txt=get_next)["findings"]
    assert [(f["severity"], f["evidence"]["stage"]) for f in found] == expected


@pytest.mark.parametrize(
    "saved",
    [
        TABLE,
        TABLE.replace("\n", "\r\n").encode("utf-16"),
        "\ufeffA title\n\n" + re.sub(r",(?! )", ";", TABLE).replace("op_", "Op ") + ";;;\n",
        re.sub(r"(?m)^(\w+),(\w+)", r"\2,\1", TABLE).replace(",10,", ",10.0,"),
    ],
)
def test_the_table_has_what_the_json_has(load, saved):
    columns = "name", "start_ns", "value", "args"
    assert brief(load(saved), *columns) == brief(load(pipeline(1, 2, 9)), *columns)


def test_batches_are_spans_and_sizes_are_counters_with_times_or_without(load):
    assert brief(load(queue([2])), "name", "start_ns", "duration_ns", "value") == [
        ("get batch", 107 * 10**6, 3 * 10**6, 0),
        ("host queue", 110 * 10**6, 0, 2),
    ]
    assert brief(load("1 64 1 3\r\n\r\n1 64 2 0"), "value", "args") == [
        (size, '{"capacity":64}') for size in (3, 0)
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (queue([1])[:-5], "line 2: it has 4 numbers"),
        (queue([1]) + "1 4 2 many 9", 'line 3: "ms or size" is "many"'),
        (queue([1]) + "0 7 2 0 9", "line 3: expected 0 and a kind"),
        (GET_NEXT.format(""), "line 2: it has 2 numbers"),
        (TABLE[:-20], 'line 4: "num_workers" is missing, expected a cell; the line is cut'),
        (TABLE.replace("[2, 2]", "[2, x]"), 'line 3: "size" is "x"'),
        (pipeline(1, 2, -3), '"size" is -3'),
        (cpu(5, float("nan")), '"idle_utilization" is "NaN"'),
    ],
    ids=range(8),
)
def test_a_faulty_file_is_named_with_place_and_cause(load, text, message):
    with pytest.raises(BadInput, match=f"some file: {re.escape(message)}"):
        load(text, "some file")
