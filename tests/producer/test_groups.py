"""A group's members are encoded once, and still reach every collective that has them."""

import json

from tests.support.batches import plain
from tests.support.rings import open_streams, ship, ship_all
from ticktrace_schemas import codec
from ticktrace_schemas.rows import EventFlag
from ticktrace_schemas.topics import Topic
from ticktrace_shipper.batching import to_batch

EVEN = list(range(0, 2048, 2))


def arguments(events):
    return [json.loads(event["args"]) for event in events if event["category"] == "collective"]


def recorded(trainer, source, **variables):
    trainer.run(trainer.script(source), **variables)
    ((report, events),) = ship_all(trainer.rings)
    assert report.dropped == 0
    return arguments(events)


def test_the_shipper_gives_a_collective_its_columns_and_no_json_for_them(trainer):
    source = """
        import numpy
        for size in (8, numpy.int64(16)):
            with ticktrace.collective("sum", "pair", [1, 0], bytes=size, op="max"): pass
        with ticktrace.collective("barrier"): pass
        """
    trainer.run(trainer.script(source))
    (stream,) = open_streams(trainer.rings)
    events = plain(to_batch([stream.read()]))
    assert [(event["group"], event["seq"], event["bytes"], event["args"]) for event in events] == [
        ('{"group":"pair","ranks":[0,1]}', 0, 8, '{"op":"max"}'),
        ('{"group":"pair","ranks":[0,1]}', 1, 16, '{"op":"max"}'),
        ('{"group":"world","ranks":null}', 0, -1, ""),
    ]
    assert {event["flags"] for event in events} == {EventFlag.SHORT_ARGS}


def test_arguments_that_fit_no_column_are_kept_as_they_were_given(trainer):
    given = [
        {"bytes": "4 kB"},
        {"bytes": -1},
        {"bytes": True},
        {"bytes": 1 << 70},
        {"seq": 70},
        {"seq": "last", "bytes": 0},
        {"mesh_dim": "tp"},
        {"mesh_dim": 3},
    ]
    source = f"""
        for args in {given}:
            with ticktrace.collective("sum", **args): pass
        """
    assert recorded(trainer, source) == [
        {"group": "world", "ranks": None, "seq": seq} | args for seq, args in enumerate(given)
    ]


def test_members_may_be_given_in_any_form_and_may_change_in_place(trainer):
    source = """
        import numpy
        def call(ranks):
            with ticktrace.collective("sum", "g", ranks): pass
        for form in (list, tuple, set, frozenset, iter, numpy.array, lambda same: same) * 2:
            call(form(range(4, -1, -2)))
        ranks = [0, 2, 4]
        call(ranks)
        ranks[1] = 3
        call(ranks)
        ranks = (0, numpy.array(5))
        call(ranks)
        ranks[1][...] = 6
        call(ranks)
        """
    assert [(args["ranks"], args["seq"]) for args in recorded(trainer, source)] == [
        *(([0, 2, 4], seq) for seq in range(15)),
        ([0, 3, 4], 0),
        ([0, 5], 0),
        ([0, 6], 0),
    ]


def test_a_group_of_16384_drops_nothing_and_travels_once_for_all_ranks_of_a_host(trainer):
    script = trainer.script("""
        for _ in range(1000):
            with ticktrace.collective("sum", "data", range(16384)): pass
        """)
    for rank in "01":
        trainer.run(script, RANK=rank, TICKTRACE_RING_EVENTS="1000")
    trainer.command("ship", "--drain")
    log = trainer.settings.open_log()
    consumer = log.read(Topic.RAW, [bound.start for bound in log.bounds(Topic.RAW)])
    (record,) = consumer.poll(1).records or consumer.poll(1).records
    assert codec.decode(Topic.RAW, record.value).strings.count(b",16383]") == 1
    consumer.close()
    log.close()

    trainer.command("serve", "--drain", "--files=none")
    assert trainer.query("""
        SELECT rank, count(DISTINCT seq) AS calls, min(json_array_length(args, 'ranks')) AS members
        FROM events GROUP BY rank ORDER BY rank""") == [
        {"rank": rank, "calls": 1000, "members": 16384} for rank in (0, 1)
    ]


def test_members_outlast_a_ring_that_wraps_and_the_shipper_that_first_read_them(trainer):
    process = trainer.start(
        trainer.script("""
            import sys
            for lap, _ in enumerate(sys.stdin):
                for group, first in [("even", 0), (f"lap {lap}", lap)] * 6:
                    ranks = range(first, 2048, 2)
                    with ticktrace.collective("sum", group, ranks, padding="x" * 15000): pass
                print(flush=True)
            """),
        TICKTRACE_RING_EVENTS="16",
    )
    for lap in range(6):
        print(file=process.stdin, flush=True)
        process.stdout.readline()
        if lap % 3 == 0:
            (stream,) = open_streams(trainer.rings)
        report, events = ship(stream)
        assert report.dropped == 0
        assert [(args["group"], args["ranks"]) for args in arguments(events)] == 6 * [
            ("even", EVEN),
            (f"lap {lap}", list(range(lap, 2048, 2))),
        ]


def test_a_forked_child_and_a_renamed_process_have_the_right_members(trainer):
    source = """
        import os
        def call(group, first):
            with ticktrace.collective("sum", group, range(first, 2048, 2)): pass
        call("even", 0)
        child = os.fork()
        if child:
            os.waitpid(child, 0)
        call("own", 1 if child else 3)
        call("even", 0)
        if child:
            ticktrace.init(rank=5)
            call("own", 1)
        """
    trainer.run(trainer.script(source))
    assert [
        [(args["group"], args["seq"], args["ranks"]) for args in arguments(events)]
        for _, events in ship_all(trainer.rings)
    ] == [
        [("even", 0, EVEN), ("own", 0, list(range(1, 2048, 2))), ("even", 1, EVEN)],
        [("own", 0, list(range(3, 2048, 2))), ("even", 0, EVEN)],
        [("own", 0, list(range(1, 2048, 2)))],
    ]


def test_groups_that_find_no_room_in_the_table_go_with_each_collective(trainer):
    source = """
        import resource, signal
        for number in range(4000):
            with ticktrace.collective("sum", "pair", [0, number + 1], bytes=1): pass
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, -1))
        for number in range(4000, 4200):
            with ticktrace.collective("sum", "pair", [0, number + 1], bytes=1): pass
        """
    assert recorded(trainer, source) == [
        {"group": "pair", "ranks": [0, number + 1], "seq": 0, "bytes": 1} for number in range(4200)
    ]


def test_an_open_collective_is_named_in_heartbeats_and_has_its_members_after_a_kill(trainer):
    process = trainer.start(
        trainer.script("""
            import sys
            with ticktrace.collective("send", "pair", [0, 1], op="max", padding="x" * 200):
                with ticktrace.collective("sum", "even", range(0, 2048, 2), bytes=64):
                    print(flush=True)
                    sys.stdin.read()
            """)
    )
    process.stdout.readline()
    ((report, _),) = ship_all(trainer.rings)
    small = {"group": "pair", "seq": 0, "ranks": [0, 1], "op": "max"}
    large = {"group": "even", "seq": 0, "bytes": 64}
    assert [json.loads(span.args) for span in report.open_spans] == [small, large]

    process.kill()
    process.wait()
    ((_, events),) = ship_all(trainer.rings)
    assert arguments(events) == [small, large | {"ranks": EVEN}]


def test_a_credential_in_the_name_of_a_group_does_not_leave_the_host(trainer):
    trainer.run(trainer.script('with ticktrace.collective("sum", "tcp://me:hunter2@hub"): pass'))
    trainer.command("serve", "--drain")
    (row,) = trainer.query('SELECT "group", args FROM events')
    assert row["group"] == json.loads(row["args"])["group"] == "tcp://me:<redacted>@hub"
