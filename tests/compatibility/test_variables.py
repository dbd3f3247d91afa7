"""The `TICKTRACE_*` variables that the library reads. Those of flags are in test_commands.py."""

import re

import pytest

from tests.compatibility import release
from tests.compatibility.changelog import assert_none_lost

pytestmark = pytest.mark.slow

VALUES = {
    "TICKTRACE_JOB": "llama",
    "TICKTRACE_ATTEMPT": "third",
    "TICKTRACE_RANK": "3",
    "TICKTRACE_WORLD_SIZE": "7",
    "TICKTRACE_HOST": "node-9",
    "TICKTRACE_POD": "pod-9",
    "TICKTRACE_FIRST_STEP": "100",
    "TICKTRACE_PROBE_RANKS": "0-2",
    "TICKTRACE_PROBE_STEPS": "101",
    "TICKTRACE_RING_EVENTS": "64",
    "TICKTRACE_HOOKS_OFF": "gc",
    "TICKTRACE_WRITER": "python",
    "TICKTRACE_SHIPPER": "external",
}
SCRIPT = """
    import gc
    garbage = [[] for _ in range(100_000)]
    for _ in ticktrace.steps(range(2)):
        ticktrace.probe("at the chosen ranks", 1.0, steps=range(1000))
        ticktrace.probe("at the chosen steps", 1.0, ranks=3)
        gc.collect()
    for _ in range(100):
        ticktrace.mark("more than the ring holds")
    print(ticktrace.flush(0.2))
    """


def test_every_documented_variable_is_a_flags_or_is_tried_here():
    pages = [release.SOURCE / "README.md", *release.SOURCE.glob("docs/*.md")]
    text = "".join(page.read_text() for page in pages)
    documented = set(re.findall(r"\bTICKTRACE_(?!TEST_)[A-Z_]+", text))
    commands = release.declarations()["commands"]
    of_flags = {flag["variable"] for flags in commands.values() for flag in flags}
    assert documented - of_flags <= {*VALUES, "TICKTRACE_DISABLE"}


def test_every_variable_of_the_library_has_its_effect(local):
    local.run(local.script(SCRIPT), TICKTRACE_DISABLE="1")
    made_no_ring = not local.rings.exists()
    done = local.run(local.script(SCRIPT), **VALUES)
    started_no_shipper = not (local.rings / "shipper.log").exists()
    local.command("serve", "--drain")

    (job,) = local.jobs()
    rows = local.query("SELECT * FROM events ORDER BY start_ns")
    heartbeats = "".join(path.read_text() for path in local.store.glob("streams/*/*.json"))

    def steps_of(name):
        return [row["step"] for row in rows if row["name"] == name]

    has_effect = {
        "TICKTRACE_DISABLE": made_no_ring,
        "TICKTRACE_JOB": job["job"] == "llama",
        "TICKTRACE_ATTEMPT": job["attempt"] == "third",
        "TICKTRACE_RANK": {row["rank"] for row in rows} == {3},
        "TICKTRACE_WORLD_SIZE": re.search(r'"world_size": ?7\b', heartbeats),
        "TICKTRACE_HOST": {row["host"] for row in rows} == {"node-9"},
        "TICKTRACE_POD": '"pod-9"' in heartbeats,
        "TICKTRACE_FIRST_STEP": steps_of("step") == [100, 101],
        "TICKTRACE_PROBE_RANKS": steps_of("at the chosen ranks") == [],
        "TICKTRACE_PROBE_STEPS": steps_of("at the chosen steps") == [101],
        "TICKTRACE_RING_EVENTS": job["dropped"] > 0,
        "TICKTRACE_HOOKS_OFF": steps_of("gc") == [],
        "TICKTRACE_WRITER": "pure-Python writer" in done.stderr,
        "TICKTRACE_SHIPPER": started_no_shipper and done.stdout == "False\n",
    }
    assert has_effect.keys() > VALUES.keys()
    assert_none_lost(name for name in has_effect if not has_effect[name])
