import json

import pytest

from tests.support.ascend import dump, tensor

FRAME = "File /src/a, b.py, line 11, in forward, \n return self.fc(x)"
NAN = float("nan")


def layer(top=5.0, **more):
    scalars = [{"type": "float", "value": float("-inf")}, {"type": "str", "value": "1"}, None]
    inputs = {"input_args": [tensor(), *scalars], "input_kwargs": {"mask": [tensor(Norm=None)]}}
    return inputs | {"output": [tensor(top, **more)], "is_recompute": False}


@pytest.mark.parametrize("stacks", [{"0": [["fc.forward"], [FRAME]]}, {"fc.forward": [FRAME]}])
def test_tensors_and_numbers_are_probes_with_their_stack(load, save, stacks):
    save("Step7/rank2/STACK.json", stacks)
    found = load(dump(**{"fc.forward": layer(md5="91E79017")}), "Step7/rank2/dump.json")
    assert [(e["name"][11:], e["value"], e["step"], e["rank"]) for e in found] == [
        (name, value, 7, 2)
        for name, value in [("input.0", 10), ("input.1", 0), ("input.mask.0", 0), ("output.0", 10)]
    ]
    assert json.loads(found[-1]["args"]) == {
        **{"max": 5, "min": 0, "mean": 2.5, "norm": 10, "shape": [2, 3], "dtype": "torch.float32"},
        **{"crc32": "91e79017", "stack": ["forward (/src/a, b.py:11)"]},
    }


def test_report_finds_the_first_nan_and_compare_the_first_checksum_that_differs(local, save):
    for job, last in (("good", layer(md5="aaaaaaaa")), ("bad", layer(md5="bbbbbbbb"))):
        for step in range(3):
            top = NAN if job == "bad" and step == 2 else 5.0
            layers = {"a": layer(top), "b": last if step else layer(), "c": layer(top)}
            save(f"{job}/step{step}/rank1/dump.json", dump(**layers))
        local.command("import", "--job", job, "--parallel=1", job)
    assert local.count("job = 'good'") == 3 * 3 * 4
    assert json.loads(local.command("report", "--job=good", "--json").stdout)["findings"] == []
    (finding,) = json.loads(local.command("report", "--job=bad", "--json").stdout)["findings"]
    assert finding["summary"].startswith(
        "`a.output.0` is the first value that is not finite, on rank 1 in step 2"
    )
    first = json.loads(local.command("compare", "good", "bad", "--json").stdout)["probes"]["first"]
    assert (first["name"], first["step"], first["b"]["crc32"]) == ("b.output.0", 1, "bbbbbbbb")
