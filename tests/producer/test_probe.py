import json
import math
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.support.rings import ship_all
from ticktrace import _tensors


def probes(trainer, source, **variables):
    done = trainer.run(trainer.script(f"import numpy as np\n{source}"), **variables)
    ((_, events),) = ship_all(trainer.rings)
    found = [e | json.loads(e["args"]) for e in events if e["kind"] == "probe"]
    return found, [line for line in done.stderr.splitlines() if "pure-Python" not in line]


def test_a_tensor_gets_msprobes_statistics_and_checksum(trainer):
    source = """
def layer(): ticktrace.probe("x", np.arange(6, dtype="f4").reshape(2, 3), checksum=True, stack=True)
layer()"""
    (found,), warnings = probes(trainer, source)
    expected = {"max": 5, "min": 0, "mean": 2.5, "norm": math.sqrt(55), "value": math.sqrt(55)}
    expected |= {"shape": [2, 3], "dtype": "float32", "crc32": "91e79017"}
    assert ({key: found[key] for key in expected}, warnings) == (expected, [])
    assert [frame.split()[0] for frame in found["stack"]] == ["layer", "<module>"]


@given(
    arrays.arrays(st.sampled_from(["f2", "f4", "i1", "u8", "?"]), arrays.array_shapes(min_side=0))
)
def test_pieces_give_what_the_whole_array_gives(array):
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(_tensors, "_CHUNK_ELEMENTS", 3)
        found, wide = _tensors.describe(array.T, True), array.astype(float).ravel()
        expected = [wide.max(), wide.min(), np.linalg.norm(wide)] if wide.size else [0, 0, 0]
    assert [found[key] for key in ("max", "min", "norm")] == pytest.approx(expected, nan_ok=True)
    assert found["crc32"] == f"{zlib.crc32(array.T.tobytes()):08x}"


def test_containers_give_a_probe_for_each_leaf_and_nothing_raises(trainer):
    source = """
loop = [1]; loop.append(loop); deep = 1
for _ in range(9): deep = [deep]
ticktrace.probe("x", {"a": [np.float32("inf"), None, "text"], 3: (2, np.ones(0))})
class Broken:
    def items(self): raise OSError("gone")
odd = dict(loop=loop, deep=deep, text="no", big=10**400, file=Broken(), many=[["a"] * 999] * 999)
for name, value in odd.items(): ticktrace.probe(name, value)
ticktrace.probe("word", [np.array(["a"]), 7])"""
    found, warnings = probes(trainer, source)
    assert {p["name"]: p["max"] for p in found} == {
        "x.a.0": "Infinity",
        "x.3.0": 2,
        "x.3.1": 0,
        "loop.0": 1,
        "word.1": 7,
    }
    assert [warning.split("'")[1][:4] for warning in warnings] == [
        "deep",
        "text",
        "big",
        "file",
        "many",
        "word",
    ]


def test_ranks_and_steps_are_selected_by_argument_or_by_variable(trainer):
    source = """
for n in ticktrace.steps(range(6)):
    ticktrace.probe("a", n); ticktrace.probe("b", n, steps=range(0, 9, 5))
    ticktrace.probe("c", n, ranks=[0, "2-3"])"""
    found, _ = probes(trainer, source, RANK="1", TICKTRACE_PROBE_STEPS="2-3")
    assert [(p["name"], p["step"]) for p in found] == [("b", 0), ("a", 2), ("a", 3), ("b", 5)]
