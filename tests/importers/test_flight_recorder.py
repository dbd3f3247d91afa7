import gzip
import json
import os
import pickle
import random
import shutil
import struct

import pytest

from tests.support.batches import plain
from tests.support.flight_recorder import START_NS, Dump
from ticktrace_importers import sources
from ticktrace_importers.formats import import_file
from ticktrace_processors.convert import convert
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.rows import EventFlag, StreamRole

FRAMES = [("all_reduce", "c10d.py", 9), ("<module>", "train.py", 12)]
OPEN = EventFlag.UNFINISHED
# A dump's beginning, up to the value of "pg_config".
HEAD = b"\x80\x02}X\x09\0\0\0pg_config"


@pytest.fixture
def spans(load):
    def spans(dump, name="trace_0"):
        content = dump.json() if ".json" in name else dump.pickle()
        return [row | {"args": json.loads(row["args"])} for row in load(content, name)]

    return spans


@pytest.fixture
def real_dumps(real_traces):
    return real_traces.with_name("flight-recorder")


def read(path):
    published = []
    (source,) = sources.find(path)
    import_file(source, "job", "import", published.append)
    rows = [row for batch in published for row in plain(convert(batch))]
    return [row | {"args": json.loads(row["args"])} for row in rows]


def one_collective(**fields):
    dump = Dump(world_size=16)
    dump.add("all_reduce", **fields)
    return dump


def test_each_entry_is_a_span_and_the_last_span_says_what_has_completed(load):
    dump = Dump(world_size=4)
    pair = dump.group("35", "TENSOR", ranks=[3, 1])
    dump.add("all_reduce", frames=FRAMES, duration_ms=0.25)
    dump.add("all_reduce", frames=FRAMES)
    dump.add(
        "_all_gather_base", pair, completed=False, sizes=[(2, 3)], dtype="BFloat16", frames=FRAMES
    )
    found = load(dump.pickle(), "trace_1")
    stack = '"stack":["all_reduce (c10d.py:9)","<module> (train.py:12)"]'
    floats = '"bytes":16,"dtype":"float32","sizes":[[4]]'
    assert [row["args"] for row in found] == [
        f'{{"group":"world","seq":1,{floats},"ranks":null}}',
        f'{{"group":"world","seq":2,{floats},{stack},"ranks":null}}',
        '{"group":"TENSOR 35","seq":1,"bytes":12,"dtype":"bfloat16","sizes":[[2,3]],'
        f'{stack},"ranks":[1,3]}}',
        '{"dump":true,"completed":{"world":2}}',
    ]
    columns = ("name", "category", "flags", "start_ns", "duration_ns")
    assert [tuple(row[column] for column in columns) for row in found] == [
        ("all_reduce", "collective", 0, START_NS, 250_000),
        ("all_reduce", "collective", 0, START_NS + 10**6, 0),
        ("all_gather", "collective", OPEN, START_NS + 2 * 10**6, 0),
        ("stack sample", "ticktrace", OPEN | EventFlag.RANGE, START_NS + 2 * 10**6, 0),
    ]
    assert {(row["rank"], row["step"], row["pid"] - row["tid"]) for row in found} == {(1, -1, 0)}
    (stream,) = load.published[-1].streams
    assert (stream["world_size"], stream["role"], stream["imported"]) == (4, StreamRole.TRAINER, 1)


def test_json_gzip_and_newer_pickle_protocols_give_the_same_events(load):
    dump = one_collective(duration_ms=1.5)
    forms = [dump.pickle(), dump.json(), gzip.compress(dump.pickle()), gzip.compress(dump.json())]
    forms.append(pickle.dumps(dump.content(), protocol=5))
    first, *others = (
        [(row["name"], row["duration_ns"], row["args"]) for row in load(form, "trace_0")]
        for form in forms
    )
    assert others == [first] * 4


@pytest.mark.parametrize(
    ("recorded", "name"),
    [
        ("allreduce_coalesced", "all_reduce"),
        ("all_gather_into_tensor_coalesced", "all_gather"),
        ("_reduce_scatter_base", "reduce_scatter"),
        ("reduce_scatter_tensor_coalesced", "reduce_scatter"),
        ("all_to_all", "all_to_all"),
        ("all_reduce_barrier", "barrier"),
        ("something_new", "something_new"),
    ],
)
def test_an_operation_has_the_name_that_the_hooks_give_it(spans, recorded, name):
    dump = Dump()
    dump.add(recorded)
    assert spans(dump)[0]["name"] == name


def test_bytes_are_a_scatters_output_and_are_left_out_for_an_unknown_dtype(spans):
    dump = Dump()
    dump.add("scatter", input_sizes=[], input_dtypes=[], dtype="Long")
    dump.add("all_reduce", dtype="Bits4", sizes=[(1,)] * 100)
    scatter, unknown, _ = (row["args"] for row in spans(dump))
    assert (scatter["bytes"], scatter["dtype"], scatter["sizes"]) == (32, "int64", [])
    assert ("bytes" in unknown, len(unknown["sizes"])) == (False, 16)


def test_a_message_names_its_global_sender_and_receiver_and_has_no_number(spans):
    dump = Dump(world_size=16)
    stages = dump.group("49", "PIPELINE", ranks=[2, 6, 10, 14])
    dump.add("all_reduce", stages)
    dump.add("send 3->2", stages)
    dump.add("recv 3<-0", stages)
    dump.add("all_reduce", stages)
    dump.add("recv 14<-1")
    dump.add("send 0->1", dump.group("7"))
    *found, last = (row["args"] for row in spans(dump, "trace_14"))
    assert [(a["group"], a.get("seq"), a.get("ranks"), "has_messages" in a) for a in found] == [
        ("PIPELINE 49", 1, [2, 6, 10, 14], False),
        ("PIPELINE 49 14>10", None, [10, 14], True),
        ("PIPELINE 49 2>14", None, [2, 14], True),
        ("PIPELINE 49", 2, [2, 6, 10, 14], True),
        ("world 1>14", None, [1, 14], True),
        ("7 14>?", None, None, True),
    ]
    assert last["completed"] == {}


@pytest.mark.parametrize("completed", [True, False])
@pytest.mark.parametrize("only_active", [True, False])
def test_a_batchs_messages_take_the_state_of_its_summary(spans, completed, only_active):
    dump = Dump()
    dump.add("send 0->1", completed=False)
    dump.add("recv 0<-1", completed=False, same_batch=True)
    dump.add("coalesced", completed=completed, same_batch=True, is_p2p=True, sizes=[])
    if only_active and completed:
        dump.entries.pop()
    flags = 0 if completed else OPEN
    found = [(row["name"], row["flags"]) for row in spans(dump)[:-1]]
    assert found == [("send", flags), ("recv", flags)]


@pytest.mark.parametrize(
    ("summary", "name"), [("coalesced", "broadcast"), ("ALLGATHER_coalesced", "all_gather")]
)
def test_a_coalesced_collective_is_one_span(spans, summary, name):
    dump = Dump()
    dump.add("_broadcast_oop", completed=False)
    dump.add("_broadcast_oop", completed=False, same_batch=True)
    dump.add(summary, same_batch=True, sizes=[])
    span, _ = spans(dump)
    assert (span["name"], span["flags"], span["args"]["bytes"]) == (name, 0, 32)


def test_what_nccl_retired_without_completing_it_is_unfinished(spans):
    assert spans(one_collective(completed=False, retired=True))[0]["flags"] == OPEN


def test_on_gloo_retired_means_completed_and_a_subgroup_has_no_members(load):
    dump = Dump(backend="gloo")
    dump.add("all_reduce", dump.group("1"))
    dump.add("send")
    dump.add("all_reduce", completed=False)
    content = dump.content()
    content["pg_config"][""]["ranks"] = "[0, 1]"
    found = load(pickle.dumps(content), "trace_0")
    subgroup, world, last = (json.loads(row["args"]) for row in found)
    assert [row["flags"] for row in found[:2]] == [0, OPEN]
    assert (subgroup["group"], "ranks" in subgroup) == ("1", False)
    assert (world["group"], world["has_messages"], last["completed"]) == ("world", True, {"1": 1})


def test_a_status_without_entries_is_named_by_order_unless_an_entry_disagrees(spans):
    dump = Dump()
    dump.skip(5, dump.group("9", "A", [0]))
    dump.skip(7, dump.group("10", "B", [0]))
    assert spans(dump)[-1]["args"]["completed"] == {"A 9": 5, "B 10": 7}
    dump.add("all_reduce", dump.group("3", "C", [0]))
    assert spans(dump)[-1]["args"]["completed"] == {"C 3": 1}


@pytest.mark.parametrize("suffix", ["", ".json"])
def test_a_dump_without_entries_takes_a_neighbours_time_or_else_its_files(tmp_path, suffix):
    empty = Dump().save(tmp_path / f"trace_1{suffix}")
    os.utime(empty, ns=(0, 1_700_000_000 * 10**9))
    assert [row["start_ns"] for row in read(empty)] == [1_700_000_000 * 10**9]
    one_collective().save(tmp_path / f"trace_0{suffix}")
    assert [row["start_ns"] for row in read(empty)] == [START_NS]


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("_dump_12", 12),
        ("nccl_trace_rank_3", 3),
        ("rank_0.json", 0),
        ("run2_trace_7.pkl.gz", 7),
        ("rank5/trace.pkl", 5),
    ],
)
def test_the_rank_is_the_number_that_ends_the_name(spans, name, rank):
    assert spans(one_collective(), name)[0]["rank"] == rank


@pytest.mark.parametrize(
    ("name", "cause"),
    [("trace.pkl", "does not hold its rank"), ("trace_20260131", "in none of the dump's groups")],
)
def test_a_dump_whose_name_has_no_rank_is_refused(spans, name, cause):
    with pytest.raises(BadInput, match=f"{cause}.*--rank"):
        spans(one_collective(), name)


def test_json_gives_way_only_to_the_pickle_of_a_dump(tmp_path, save):
    dump = one_collective()
    whole = dump.save(tmp_path / "rank_0.pkl")
    part = dump.save(tmp_path / "rank_0.json")
    dump.save(tmp_path / "rank_1.json")
    save("rank_1", pickle.dumps({"weights": 1}))
    dump.save(tmp_path / "rank_2")
    save("rank_2.json", {"traceEvents": []})
    assert sources.find_duplicates(sources.find(tmp_path)) == {part: whole}


def test_a_pickle_of_something_else_is_an_unknown_format(load):
    with pytest.raises(BadInput, match="its format is unknown"):
        load(pickle.dumps({"version": "2.10", "entries": []}), "other_0.pkl")


def shared(levels, width):
    value = [1]
    for _ in range(levels):
        value = [value] * width
    return pickle.dumps({"pg_config": value})


BAD_DUMPS = {
    r"byte 200: the file is cut short": one_collective().pickle()[:200],
    r"line 1, byte \d+: the file is cut short": one_collective().json()[:200],
    r"byte \d+: more data follows": one_collective().pickle() * 2,
    r"byte 17: the pickle names a class .*'builtins print'": HEAD + b"cbuiltins\nprint\n)Rs.",
    r"byte \d+: the pickle names a class": pickle.dumps({"pg_config": print}),
    r"byte 18: .* BINPERSID": HEAD + b"NQs.",
    r"byte 18: the memo index is 4,000,000,000": HEAD
    + b"Nr"
    + struct.pack("<I", 4 * 10**9)
    + b"s.",
    r"byte 19: a tuple is nested": HEAD + b"N" + b"\x85" * 500_000 + b"s.",
    r"the pickle's values are nested over": HEAD + b"]" * 100_000 + b"a" * 99_999 + b"s.",
    r"the pickle's values are nested over 16": HEAD + b"]q\0h\0as.",
    r"the pickle's shared references": shared(levels=8, width=100),
    r"the pickle is damaged": HEAD + b"h\x07s.",
    r"byte \d+: .* a frame ends inside": b"\x80\x04\x95\x03" + bytes(7) + HEAD[2:] + b"Ns.",
    r"'.ud800' is not valid text": one_collective(time_created_ns="\ud800").pickle(),
    r"it has over 64 MiB": gzip.compress(HEAD + bytes(64 << 20), compresslevel=1),
    r"Flight Recorder format 3.0 needs a newer ticktrace": Dump(version="3.0").pickle(),
    r'"version" is missing or malformed': Dump(version=2.1).json(),
    r"entries\[0\].time_created_ns: expected `int`": one_collective(time_created_ns="x").json(),
    r"entries\[0\].input_sizes\[0\]\[0\]: expected": one_collective(sizes=[(-1,)]).pickle(),
    r"entries\[0\].frames\[0\].line: expected": one_collective(frames=[("f", "g", None)]).pickle(),
    r"pg_config\['0'\].ranks": Dump().json().replace(b"[0, 1]", b"[0, x]"),
}


@pytest.mark.parametrize("message", BAD_DUMPS)
def test_a_bad_dump_is_refused_with_its_name_the_place_and_the_cause(load, message):
    with pytest.raises(BadInput, match=f"trace_0: {message}"):
        load(BAD_DUMPS[message], "trace_0")
    assert load.published == []


def test_a_damaged_pickle_is_imported_or_refused_but_never_crashes(load):
    dump = one_collective(frames=FRAMES, duration_ms=1.0)
    dump.add("send 0->1", dump.group("1", "A", [0, 1]))
    choice = random.Random(0)
    refused = 0
    for _ in range(1000):
        data = bytearray(dump.pickle())
        data[choice.randrange(len(data))] = choice.randrange(256)
        try:
            load(bytes(data), "trace_0")
        except BadInput:
            refused += 1
    assert refused > 500


def test_an_archive_with_ranks_missing_is_imported_once(local, tmp_path):
    for rank in (0, 5):
        one_collective().save(tmp_path / "dumps" / f"trace_{rank}")
    archive = shutil.make_archive(str(tmp_path / "dumps"), "gztar", tmp_path / "dumps")
    for path in (archive, tmp_path / "dumps"):
        local.command("import", "--job=j", "--parallel=1", path)
        assert local.count("job = 'j'") == 4


@pytest.mark.parametrize("folder", ["gil-held", "gpu-error"])
def test_real_dumps_agree_on_their_groups_and_on_the_time(real_dumps, folder):
    rows = [row for path in (real_dumps / folder).iterdir() for row in read(path)]
    assert sorted(row["rank"] for row in rows if row["name"] == "stack sample") == list(range(16))
    times = [row["start_ns"] for row in rows]
    assert max(times) - min(times) < 600 * 10**9
    members = {}
    for row in rows:
        if row["category"] == "collective":
            ranks = row["args"]["ranks"]
            assert members.setdefault(row["args"]["group"], ranks) == ranks
            assert (row["flags"], row["rank"] in (ranks or range(16))) == (OPEN, True)


def test_a_real_dump_without_entries_says_how_far_its_groups_have_come(real_dumps):
    (row,) = read(real_dumps / "gil-held" / "_dump_9")
    assert row["args"]["completed"]["TENSOR_MODEL_PARALLEL_GROUP 37"] == 88683


def test_real_gloo_dumps_show_their_mismatch(real_dumps):
    folder = real_dumps / "gloo-mismatch"
    skipped = sources.find_duplicates(sources.find(folder))
    assert sorted(path.name for path in skipped) == ["rank_0.json", "rank_1.json"]
    for name, operation in (("rank_0", "all_reduce"), ("rank_1.json", "broadcast")):
        *_, last, _ = read(folder / name)
        assert (last["name"], last["args"]["seq"], last["flags"]) == (operation, 4, OPEN)
