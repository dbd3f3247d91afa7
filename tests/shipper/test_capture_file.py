import gzip
import json

import pytest

IDENTITY = {
    "job": "j",
    "attempt": "a",
    "rank": 1,
    "world_size": 2,
    "host": "h",
    "pod": "",
    "pid": 7,
}
BASE = 1_700_000_000 * 10**9


def leave(deployment, name, trace, windows, version=1):
    about = {"version": version, "identity": IDENTITY, "windows": windows, "shift_ns": 500}
    deployment.rings.mkdir(exist_ok=True)
    content = json.dumps(about).encode() + b"\n" + gzip.compress(trace)
    (deployment.rings / f"{name:016x}.capture").write_bytes(content)


def event(name, category, ts, pid=7, **more):
    return {
        "ph": "X",
        "name": name,
        "cat": category,
        "ts": ts,
        "dur": 1,
        "pid": pid,
        "tid": 7,
    } | more


def test_events_keep_to_their_windows_and_a_kernel_to_its_launch_and_a_repeat_adds_nothing(local):
    events = []
    for key, (launched, ran) in enumerate([(5, 12), (15, 25), (22, 90), (35, 95)]):
        args = {"correlation": key}
        events += [
            event(f"kernel {key}", "kernel", ran, pid=0, args=args),
            event("launch", "ac2g", ran, pid=0, ph="f", id=key),
            event(f"launch {key}", "cuda_runtime", launched, args=args),
            event("launch", "ac2g", launched, ph="s", id=key),
        ]
    trace = json.dumps({"traceEvents": events, "baseTimeNanoseconds": BASE}).encode()
    for _ in range(2):
        leave(
            local, 1, trace, [[3, BASE + 10_000, BASE + 20_000], [4, BASE + 20_000, BASE + 30_000]]
        )
        local.command("serve", "--drain")
    sql = f"SELECT name, step, start_ns - {BASE} AS ns FROM events WHERE kind IN ('span', 'flow')"
    assert [tuple(row.values()) for row in local.query(f"{sql} ORDER BY ns, name")] == [
        *[("launch", 3, 15_500), ("launch 1", 3, 15_500), ("launch", 4, 22_500)],
        *[("launch 2", 4, 22_500), ("kernel 1", 3, 25_500), ("kernel 2", 4, 90_500)],
    ]
    assert [(job["events"], job["missing"]) for job in local.jobs()] == [(8, 0)]
    assert not list(local.rings.glob("*.capture"))


@pytest.mark.parametrize(
    ("trace", "version", "cause"),
    [(b"[]", 2, "capture format 2 needs a newer"), (b'[{"ph": "X", "ts', 1, "line 1, byte")],
)
def test_a_file_that_cannot_be_read_is_named_and_kept_and_the_next_ships(
    local, trace, version, cause
):
    leave(local, 1, trace, [[0, 0, 10**6]], version)
    leave(local, 2, json.dumps([event("op", "cpu_op", 1)]).encode(), [[0, 0, 10**6]])
    errors = local.command("serve", "--drain").stderr
    assert f"{1:016x}.capture: cannot be shipped" in errors
    assert cause in errors
    assert (len(list(local.rings.glob("*.bad"))), local.count()) == (1, 1)
