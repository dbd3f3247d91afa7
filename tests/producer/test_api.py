import json
import math
from collections import Counter

import pytest

import ticktrace
from tests.support.rings import ship_all
from ticktrace._shared import tick_source
from ticktrace_schemas.rows import EventFlag


def record(trainer, source, **variables):
    trainer.run(trainer.script(source), **variables)
    ((report, events),) = ship_all(trainer.rings)
    assert report.dropped == 0
    return events


def end(event):
    return event["start_ns"] + event["duration_ns"]


def test_the_c_extension_is_built_and_every_public_name_exists():
    assert tick_source.uses_extension
    assert [name for name in ticktrace.__all__ if not callable(getattr(ticktrace, name))] == [
        "mstx"
    ]


def test_spans_nest_and_keep_their_category_and_arguments(trainer):
    inner, outer = record(
        trainer,
        """
        with ticktrace.span("outer", category="model", tokens=4096, rate=0.5, tag="a", on=True):
            with ticktrace.span(name="inner"):
                pass
        """,
    )
    assert (outer["name"], outer["category"], inner["category"]) == ("outer", "model", "user")
    assert json.loads(outer["args"]) == {"tokens": 4096, "rate": 0.5, "tag": "a", "on": True}
    assert outer["start_ns"] <= inner["start_ns"] <= end(inner) <= end(outer)
    assert (inner["index"], outer["index"], outer["thread"]) == (0, 1, "MainThread")


def test_a_span_agrees_with_the_clocks_read_around_it(trainer):
    done = trainer.run(
        trainer.script("""
        import time
        with ticktrace.span("warm"): pass
        wall, before = time.time_ns(), time.monotonic_ns()
        with ticktrace.span("sleep"):
            first = time.monotonic_ns()
            time.sleep(0.3)
            last = time.monotonic_ns()
        print(wall, last - first, time.monotonic_ns() - before, time.time_ns())
        """)
    )
    wall_before, inside, outside, wall_after = map(int, done.stdout.split())
    ((_, (_, span)),) = ship_all(trainer.rings)
    slew = 50_000  # NTP may change the monotonic clock's rate between two anchors.
    assert inside - slew <= span["duration_ns"] <= outside + slew
    assert wall_before - slew <= span["start_ns"] <= end(span) <= wall_after + slew


def test_an_exception_passes_through_and_the_span_is_recorded(trainer):
    events = record(
        trainer,
        """
        try:
            with ticktrace.step(), ticktrace.collective("all_reduce"), ticktrace.span("bad"):
                raise KeyError
        except KeyError:
            ticktrace.mark("caught")
        """,
    )
    assert [e["name"] for e in events] == ["bad", "all_reduce", "step", "caught"]


def test_decorators_time_functions_coroutines_and_generators_to_their_end(trainer):
    events = record(
        trainer,
        """
        import asyncio, inspect

        @ticktrace.span("recursive")
        def depth(n):
            "doc"
            return n and 1 + depth(n - 1)

        @ticktrace.span
        def bare(): return 7

        @ticktrace.span("coroutine")
        async def coroutine():
            await asyncio.sleep(0)
            ticktrace.mark("in coroutine")
            return [item async for item in async_generator()]

        @ticktrace.span("async generator")
        async def async_generator():
            yield 1
            ticktrace.mark("in async generator")

        @ticktrace.span("generator")
        def generator():
            yield 1
            ticktrace.mark("in generator")

        assert (depth(2), depth.__doc__, bare(), list(generator())) == (2, "doc", 7, [1])
        assert inspect.iscoroutinefunction(coroutine) and asyncio.run(coroutine()) == [1]
        """,
    )
    assert [e["name"] for e in events] == [
        *["recursive"] * 3,
        *("bare", "in generator", "generator", "in coroutine"),
        *("in async generator", "async generator", "coroutine"),
    ]


def test_steps_count_across_loops_and_hold_the_wait_for_data(trainer):
    events = record(
        trainer,
        """
        for item in ticktrace.steps("ab"):
            ticktrace.mark(item)
        ticktrace.mark("between")
        for item in ticktrace.steps(iter("cd")):
            ticktrace.mark(item)
            break
        with ticktrace.step(100): pass
        ticktrace.step()(lambda: ticktrace.mark("decorated"))()
        """,
    )
    assert [(e["name"], e["step"]) for e in events] == [
        *[("data", 0), ("a", 0), ("step", 0), ("data", 1), ("b", 1), ("step", 1), ("between", -1)],
        *[("data", 2), ("c", 2), ("step", 2), ("step", 100), ("decorated", 101), ("step", 101)],
    ]


def test_collectives_are_numbered_by_group_name_and_members(trainer):
    events = record(
        trainer,
        """
        for group, ranks in [("dp", [0, 2]), ("dp", [1, 3]), ("dp", (2, 0)), ("world", None)]:
            with ticktrace.collective("all_reduce", group=group, ranks=ranks): pass
        with ticktrace.collective("barrier", bytes=8): pass
        """,
    )
    assert {e["category"] for e in events} == {"collective"}
    assert [json.loads(e["args"]) for e in events] == [
        {"group": "dp", "ranks": [0, 2], "seq": 0},
        {"group": "dp", "ranks": [1, 3], "seq": 0},
        {"group": "dp", "ranks": [0, 2], "seq": 1},
        {"group": "world", "ranks": None, "seq": 0},
        {"group": "world", "ranks": None, "seq": 1, "bytes": 8},
    ]


def test_counters_keep_any_number_and_flow_ends_are_numbered_densely(trainer):
    events = record(
        trainer,
        """
        import numpy
        for value in (0.31, numpy.float32(2), float("-inf"), float("nan"), "not a number"):
            ticktrace.counter("loss", value)
        ticktrace.flow_start(numpy.int64(7), name="batch", scope="rank")
        ticktrace.flow_end(7, name="batch", scope="rank")
        ticktrace.flow_end("7", scope="process")
        """,
    )
    *numbers, nan = [e["value"] for e in events[:4]]
    assert (numbers, math.isnan(nan)) == ([0.31, 2, -math.inf], True)
    assert [(e["kind"], e["key"], e["link"], e["flags"]) for e in events[4:]] == [
        ("flow_start", '{"key":7}', 0, EventFlag.RANK_SCOPE),
        ("flow_end", '{"key":7}', 0, EventFlag.RANK_SCOPE),
        ("flow_end", '{"key":"7"}', 1, EventFlag.STREAM_SCOPE),
    ]


def test_ranges_overlap_and_end_on_another_thread_once(trainer):
    first, second = record(
        trainer,
        """
        import threading
        first, second = ticktrace.range_start("first"), ticktrace.range_start("second")
        thread = threading.Thread(target=ticktrace.range_end, args=(first,))
        thread.start(); thread.join()
        for handle in (second, second, first, None, 0):
            ticktrace.range_end(handle)
        """,
    )
    assert first["start_ns"] <= second["start_ns"] <= end(first) <= end(second)
    assert (first["thread"], first["flags"]) == ("MainThread", EventFlag.RANGE)


def test_threads_that_start_together_and_share_a_span_lose_nothing(trainer):
    events = record(
        trainer,
        """
        import sys, threading
        sys.setswitchinterval(1e-5)
        shared, barrier = ticktrace.span("shared"), threading.Barrier(8)
        def work():
            barrier.wait()
            for n in range(300):
                with shared, ticktrace.span(f"name {n}", n=n): pass
        threads = [threading.Thread(target=work, name=f"t{n}") for n in range(8)]
        [t.start() for t in threads]; [t.join() for t in threads]
        """,
    )
    assert Counter(e["thread"] for e in events) == {f"t{n}": 600 for n in range(8)}
    assert all(e["name"] == f"name {json.loads(e['args'])['n']}" for e in events if e["args"])


def test_more_open_tasks_than_slots_are_all_recorded(trainer):
    events = record(
        trainer,
        """
        import asyncio
        async def task(n):
            with ticktrace.span("task", n=n):
                await asyncio.sleep(0.01)
        async def main():
            await asyncio.gather(*map(task, range(1000)))
        asyncio.run(main())
        """,
    )
    assert sorted(json.loads(e["args"])["n"] for e in events) == list(range(1000))
    assert min(e["duration_ns"] for e in events) > 9_000_000


def test_names_past_the_table_travel_with_their_events(trainer):
    events = record(
        trainer,
        """
        for n in range(3000):
            ticktrace.mark(f"{n:0100}", category=f"c{n}", n=n)
        """,
    )
    assert [(e["name"], e["category"], e["args"]) for e in events] == [
        (f"{n:0100}", f"c{n}", f'{{"n":{n}}}') for n in range(3000)
    ]


def test_wrong_arguments_warn_and_never_raise(trainer):
    done = trainer.run(
        trainer.script("""
        class Hostile:
            def __repr__(self): raise RuntimeError
            __str__ = __repr__
        ticktrace.init(rank="first")
        with ticktrace.step(-1), ticktrace.span(Hostile(), category=None, value=Hostile(), self=1):
            with ticktrace.collective("c", ranks=5):
                ticktrace.flow_start(None, scope="planet")
        """)
    )
    ((_, events),) = ship_all(trainer.rings)
    assert [e["name"] for e in events] == ["flow", "c", "<Hostile>", "step"]
    assert json.loads(events[2]["args"]) == {"value": "<unprintable Hostile>", "self": 1}
    assert all(word in done.stderr for word in ("'first'", "step number", "ranks of", "'planet'"))


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({"TICKTRACE_DISABLE": "1"}, ""),
        ({"TICKTRACE_RING_DIR": "/dev/null/rings"}, "tracing is off"),
    ],
)
def test_without_a_ring_every_call_does_nothing(trainer, variables, warning):
    done = trainer.run(
        trainer.script("""
        ticktrace.init(job="j")
        for item in ticktrace.steps([1, 2]):
            with ticktrace.span("s", n=[1]), ticktrace.collective("c"), ticktrace.step():
                ticktrace.mark("m"); ticktrace.counter("c", 1); ticktrace.flow_start(1)
                ticktrace.range_end(ticktrace.range_start("r"))
                print(ticktrace.span("d")(abs)(-item))
        print(ticktrace.flush())
        """),
        **variables,
    )
    assert done.stdout.split() == ["1", "2", str(not warning)]
    assert warning in done.stderr
    assert len(done.stderr.splitlines()) == bool(warning)
    assert not trainer.rings.exists()


def test_a_decorator_without_parentheses_still_runs_its_function(trainer):
    events = record(
        trainer,
        """
        import functools
        @ticktrace.step
        @ticktrace.collective
        @ticktrace.span
        @functools.cache
        def train(batch): return batch + 1
        assert train(1) == 2
        """,
    )
    assert [(e["name"], e["category"]) for e in events] == [
        ("train", "user"),
        ("train", "collective"),
        ("step", "step"),
    ]


def test_spans_can_be_copied_and_pickled_and_a_copy_is_closed(trainer):
    events = record(
        trainer,
        """
        import copy, pickle
        handle, step = ticktrace.range_start("range"), ticktrace.step(4)
        with step:
            blocks = [ticktrace.span("s", name="mine"), ticktrace.collective("c"), step, handle]
            *blocks, copied = copy.deepcopy(pickle.loads(pickle.dumps(blocks)))
        ticktrace.range_end(copied)
        for block in blocks:
            with block: pass
        ticktrace.range_end(handle)
        """,
    )
    assert [e["name"] for e in events] == ["step", "s", "c", "step", "range"]
    assert events[1]["args"] == '{"name":"mine"}'


def test_tasks_that_share_a_span_each_get_their_own_start_and_end(trainer):
    events = record(
        trainer,
        """
        import asyncio
        shared = ticktrace.span("shared")
        async def task():
            with shared:
                await asyncio.sleep(0)
        async def main(): await asyncio.gather(task(), task(), task())
        asyncio.run(main())
        """,
    )
    starts = [e["start_ns"] for e in events]  # in the order of their ends
    assert (len(starts), starts) == (3, sorted(starts))


def test_steps_keeps_no_reference_to_a_batch(trainer):
    (_, mark, _) = record(
        trainer,
        """
        import weakref
        for batch in ticktrace.steps(set() for _ in range(1)):
            reference = weakref.ref(batch)
            del batch
            ticktrace.mark("freed" if reference() is None else "kept")
        """,
    )
    assert mark["name"] == "freed"


def test_steps_stands_in_for_its_loader(trainer):
    events = record(
        trainer,
        """
        loader = ticktrace.steps("ab")
        assert len(loader) == 2 and ticktrace.steps(iter("")) and not ticktrace.steps([])
        for item in loader: break
        ticktrace.mark("left")
        assert list(loader) == ["a", "b"] == [next(loader), *loader]
        """,
    )
    assert [e["step"] for e in events if e["name"] != "data"] == [0, -1, 1, 2, 3, 4]


def test_spans_that_are_kept_or_nested_deeply_keep_their_own_names(trainer):
    events = record(
        trainer,
        """
        def nest(depth):
            with ticktrace.span(f"level {depth}", n=depth):
                if depth:
                    nest(depth - 1)

        kept = ticktrace.span("kept")
        enter, leave = (span := ticktrace.span("by its methods")).__enter__, span.__exit__
        del span
        nest(20)
        with kept:
            enter()
            nest(20)
            leave()
        """,
    )
    levels = {(f"level {n}", f'{{"n":{n}}}'): 2 for n in range(21)}
    found = Counter((event["name"], event["args"]) for event in events)
    assert found == levels | {("kept", ""): 1, ("by its methods", ""): 1}
