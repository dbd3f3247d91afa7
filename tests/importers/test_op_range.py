import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.importers.test_chrome import brief
from tests.support.ascend import CALIBRATION, ZERO_NS, ZERO_TICK, calibrate, op
from ticktrace_schemas.errors import BadInput

NAME = "FRAMEWORK/mindspore.op_range"


def test_records_are_named_and_classified_as_mindspore_does(load, tmp_path):
    calibrate(tmp_path)
    records = [
        op(1, 3, t17="shape:[1:2];kind:x;"),
        op(0, 9),
        op(4, 4, flow=8),
        op(6, 5, "flow", flow=8),
        op(7, 8, flow=8, tid=9, indexes=(99, 999, 0)),
        op(1, 2, flags=(1, 1, 0), t15="Ascend", t16="RunGraph"),
        op(1, 2, flags=(0, 1, 0)),
        op(1, 2, "train.py(3): step", flags=(1, 1, 1)),
        b"\0\0\2\0\0\0ab",
    ]
    found = load(b"".join(records), NAME)
    assert brief(found, "kind", "name", "tid", "duration_ns") == [
        ("span", "Kernel::KernelLaunch::op", 7, 40),
        ("mark", "Kernel::KernelLaunch::op", 7, 0),
        ("flow_start", "mindspore_to_self", 7, 0),
        ("span", "Default::Default::op", 9, 20),
        ("flow_end", "mindspore_to_self", 9, 0),
        ("span", "Ascend::RunGraph::op", 7, 20),
        ("span", "RunGraph", 7, 20),
        ("span", "train.py(3): step", 7, 20),
    ]
    assert brief(found[:1], "start_ns", "step", "args", "process", "thread") == [
        (ZERO_NS + 20, 3, '{"shape":"[1:2]","kind":"x"}', "MindSpore (CPU)", "Thread 7")
    ]
    assert load.published[0].events["start"][0] == ZERO_TICK + 1  # The processor converts it.
    assert load.summary.skipped == {"records with no start": 1, "records that are too short": 1}


@given(st.decimals("0.5", 6000, places=6), st.lists(st.integers(1, 10**14), min_size=1, max_size=9))
def test_a_time_is_the_exact_fraction(load, tmp_path, megahertz, ticks):
    calibrate(tmp_path, info=f'{{"CPU": [{{"Frequency": {megahertz}}}]}}')
    found = load(b"".join(op(tick, tick) for tick in ticks), NAME)
    exact = [round(ZERO_NS + tick * 1000 / Fraction(megahertz)) for tick in ticks]
    assert [event["start_ns"] for event in found] == exact


@pytest.mark.parametrize(
    ("changes", "ns"),
    [
        ({"info": "{}"}, 10),
        ({"info": '{"CPU": [{"Frequency": ""}]}'}, 10),
        ({"info": '{"cpu": [{"FREQUENCY": 50,},], "x": NaN}'.encode("utf-16")}, 20),
        (
            {"host_start": "\ufeff" + CALIBRATION["host_start.log"].upper().replace("\n", "\r\n")},
            20,
        ),
        ({"host_start": CALIBRATION["host_start.log"].replace(":", " =")}, 20),
    ],
)
def test_a_calibration_reads_however_it_is_saved(load, tmp_path, changes, ns):
    calibrate(tmp_path, **changes)
    assert load(op(1, 2), "Framework/renamed.bin")[0]["start_ns"] == ZERO_NS + ns


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"host_start": None}, "there is no host/host_start.log"),
        ({"start_info": None}, "host/start_info is missing"),
        ({"info": None}, "host/info.json is missing"),
        ({"info": '{"CPU": [{"Frequency": "0"}]}'}, 'info.json: "Frequency" is "0", expected'),
        ({"info": '{"CPU": [{"Frequency": "fast"}]}'}, 'info.json: "Frequency" is "fast"'),
        (
            {"start_info": '{"collectionTimeBegin": "1'},
            "start_info: line 1, byte 24: the file is cut",
        ),
        ({"host_start": "[Host]\nclock_monotonic_raw: 1"}, 'host_start.log: "cntvct" is missing'),
        ({"host_start": "[Device0]\ncntvct: 1"}, "host_start.log: it has no [Host] section"),
        ({"host_start": "cntvct: 1"}, "host_start.log: File contains no section headers"),
    ],
)
def test_a_faulty_calibration_is_named_and_nothing_is_published(load, tmp_path, changes, message):
    calibrate(tmp_path, **changes)
    with pytest.raises(BadInput, match=rf"mindspore\.op_range: .*{re.escape(message)}"):
        load(op(1, 2), NAME)
    assert load.published == []


def test_a_file_that_is_cut_short_keeps_its_whole_records_and_its_stream(load, tmp_path):
    calibrate(tmp_path)
    whole = op(1, 2) + op(3, 4)
    part = load(whole[:-1], NAME)
    assert load.summary.fault.endswith(f"byte {len(whole) // 2}: the file is cut short")
    assert (load(whole, NAME)[:1], load.summary.fault) == (part, "")
    with pytest.raises(BadInput, match="byte 0: the counter is not within"):
        load(op(1, 1 << 63), NAME)
