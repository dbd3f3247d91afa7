"""Today's library on what the release's pickled, as a checkpoint of a whole model would hold it.

A pickle names the classes and attributes of its objects, so it binds even private names.
"""

import json

import pytest

pytestmark = pytest.mark.slow

MODEL = """
    @ticktrace.span("decorated", size=2)
    def forward():
        pass
    """
WITH = "with loaded: pass"
# By what is pickled: how it is made, how it is used once loaded, and the spans that it records.
CASES = {
    "span": ("ticktrace.span('forward', size=3)", WITH, [("forward", None, {"size": 3})]),
    "step": ("ticktrace.step(4)", WITH, [("step", 4, {})]),
    "decorated function": ("model.forward", "loaded()", [("decorated", None, {"size": 2})]),
    "collective": (
        "ticktrace.collective('sum', 'pair', [1, 0], bytes=8)",
        WITH,
        [("sum", None, {"group": "pair", "seq": 0, "ranks": [0, 1], "bytes": 8})],
    ),
    "steps": (
        "ticktrace.steps(['batch'])",
        "assert list(loaded) == ['batch']",
        [("step", 0, {}), ("data", 0, {})],
    ),
}


@pytest.mark.parametrize("writer", ["c", "python"])
@pytest.mark.parametrize("case", CASES)
def test_what_the_release_pickled_loads_and_records(local, old, case, writer):
    expression, use, expected_spans = CASES[case]
    local.environment["TICKTRACE_WRITER"] = writer
    local.script(MODEL, "model.py")
    save = f"import model, pickle\nopen('saved', 'wb').write(pickle.dumps({expression}))"
    local.run(old.script(save))

    load = f"import pickle\nloaded = pickle.loads(open('saved', 'rb').read())\n{use}"
    local.run(local.script(load))
    local.command("serve", "--drain")
    rows = local.query("SELECT name, step, args FROM events ORDER BY start_ns")
    spans = [(row["name"], row["step"], json.loads(row["args"] or "{}")) for row in rows]
    assert spans == expected_spans
