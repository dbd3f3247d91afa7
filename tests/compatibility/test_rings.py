"""Today's shipper on the rings that the release's library wrote."""

import json

import pytest

from tests.compatibility import release, training

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("writer", ["c", "python"])]

STUCK = """
    import sys
    with ticktrace.step(7):
        with ticktrace.span("forward"):
            pass
        with ticktrace.span("backward", layer=3):
            print("stuck", flush=True)
            sys.stdin.read()
    """


def test_the_ring_of_a_process_that_ended_is_stored_whole(local, old, writer):
    training.train(local, release.PYTHON, "ended", TICKTRACE_WRITER=writer)
    assert len(list(local.rings.glob("*.ring"))) == 2
    local.command("serve", "--drain")
    training.assert_stored_whole(local, "ended")


def test_the_ring_of_a_killed_process_is_stored_with_its_open_spans(local, old, writer):
    process = local.start(old.script(STUCK), TICKTRACE_WRITER=writer)
    assert process.stdout.readline() == "stuck\n"
    process.kill()
    process.wait()

    local.command("serve", "--drain")
    rows = local.query("SELECT name, step, unfinished, args FROM events ORDER BY start_ns")
    assert [(row["name"], row["step"], row["unfinished"]) for row in rows] == [
        ("step", 7, True),
        ("forward", 7, False),
        ("backward", 7, True),
    ]
    assert json.loads(rows[-1]["args"]) == {"layer": 3}
    assert [(job["state"], job["missing"]) for job in local.jobs()] == [("dead", 0)]


def test_a_collective_gets_its_columns_and_keeps_its_members(local, old, writer):
    source = 'with ticktrace.collective("sum", "even", range(0, 2048, 2), bytes=8): pass'
    local.run(old.script(source), TICKTRACE_WRITER=writer)
    local.command("serve", "--drain")
    (row,) = local.query('SELECT "group", seq, bytes, args FROM events')
    arguments = json.loads(row.pop("args"))
    assert row == {"group": "even", "seq": 0, "bytes": 8}
    assert arguments == row | {"ranks": list(range(0, 2048, 2))}
