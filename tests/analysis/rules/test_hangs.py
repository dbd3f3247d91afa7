"""Four ranks have made five steps of 100 ms. Each case is where they stand some seconds later."""

import pytest

from tests.support.timelines import MS, Timeline, arguments, collective, opened, span
from ticktrace_schemas.rows import EventFlag, StreamState
from ticktrace_schemas.status import STACK_SAMPLE

STEP = opened("step", 500, 5)
WAITS = [STEP, opened("all_reduce", 596, 5, arguments(5))]
LOADS = [STEP, opened("data", 500, 5)]
STOPPED = opened(STACK_SAMPLE, 7000, 5, '{"stopped":true,"stack":["f (a.py:1)"]}')


def found(*ranks, seconds=11, timeline=None, silence=None, step=0):
    """Each rank is its open spans, or fields of its heartbeat."""
    usual = {"seen_ns": round((600 + 1000 * seconds) * MS), "state": "running", "step": step}
    changes = [usual | (r if isinstance(r, dict) else {"open_spans": r}) for r in ranks]
    return (timeline or Timeline().train(5)).findings(dict(enumerate(changes)), silence)


def verdict(*ranks, **more):
    return [(f.kind, f.ranks, f.evidence["state"]) for f in found(*ranks, **more)]


def test_the_rank_that_has_not_entered_is_blamed_with_its_open_span():
    assert found(WAITS, WAITS, LOADS, WAITS, seconds=9.8) == []
    (hang,) = found(WAITS, WAITS, LOADS, WAITS)
    assert hang.summary == (
        "rank 2 has been stuck in `data` of step 5 for 11 s; ranks 0-1, 3 wait in `all_reduce`"
    )
    assert (hang.hosts, hang.phase, hang.since_ns, hang.evidence["seq"]) == (
        ["h2"],
        "data",
        500 * MS,
        5,
    )


def test_a_job_of_long_steps_gets_five_of_them():
    def after(seconds):
        timeline = Timeline().train(5, lambda step, rank: {"forward": 9900})
        return found(WAITS, WAITS, LOADS, WAITS, seconds=50 + seconds, timeline=timeline)

    assert (len(after(49)), len(after(51))) == (0, 1)


def test_a_checkpoint_and_a_first_compile_get_half_an_hour():
    saves = [STEP, opened("checkpoint", 500, 5)]
    assert verdict(saves, WAITS, WAITS, WAITS, seconds=1700) == []
    assert verdict(saves, LOADS, LOADS, LOADS, seconds=1700) == []
    assert verdict(saves, WAITS, WAITS, WAITS, seconds=1900) == [("hang", [0], "stuck")]
    compiles = [opened("step", 0, 0), opened("forward", 1, 0)]
    assert verdict(*[compiles] * 4, seconds=1700, timeline=Timeline()) == []


def test_a_rank_that_is_busy_with_other_work_is_waited_for_but_its_other_threads_do_not_count():
    for tid, expected in ((101, []), (7, [("hang", [0], "stuck")])):
        timeline = Timeline().train(5)
        timeline.events[0].append(span("generate samples", 10_000, 11_000, tid=tid))
        assert verdict([], WAITS, WAITS, WAITS, timeline=timeline) == expected


def test_a_rank_that_is_stopped_inside_the_collective_is_found_too():
    assert verdict(WAITS, WAITS, WAITS, WAITS) == [("hang", [], "stuck")]
    (hang,) = found(WAITS, [*WAITS, STOPPED], WAITS, WAITS)
    assert (hang.ranks, hang.evidence["state"], hang.evidence["stack"]) == (
        [1],
        "stopped",
        ["f (a.py:1)"],
    )


def test_on_a_device_only_flight_recorders_status_says_who_has_not_completed():
    def status(completed):
        return opened(STACK_SAMPLE, 7000, 5, f'{{"completed":{{"world":{completed}}}}}')

    def timeline():
        made = Timeline().train(5)
        for rank in range(3):
            made.events[rank].append(collective(596, 597, 5, 5))
        return made

    sixth = opened("all_reduce", 597, 5, arguments(6))
    ahead, behind = [STEP, sixth], [*WAITS, sixth]
    assert verdict(*[ahead] * 3, behind, timeline=timeline()) == [("hang", [], "stuck")]
    (hang,) = found(*[[*ahead, status(5)]] * 3, [*behind, status(4)], timeline=timeline())
    assert (hang.ranks, hang.cause) == ([3], "device_errors")


def test_waits_are_followed_through_groups_and_messages_to_their_root():
    def waits(name, *ranks):
        return [STEP, opened(name, 596, 5, arguments(0, name, ranks))]

    chain = waits("a", 0, 1), waits("b", 1, 2), waits("c", 2, 3), LOADS
    assert verdict(*chain) == [("hang", [3], "stuck")]
    receives = [STEP, opened("recv", 596, 5, category="communication")]
    assert verdict(waits("a", 0, 1), receives, waits("c", 2, 3), LOADS) == [("hang", [3], "stuck")]
    (deadlock,) = found(*[waits("a", 0, 1, 2, 3)] * 2, *[waits("b", 0, 1, 2, 3)] * 2)
    assert (deadlock.ranks, "different collectives" in deadlock.summary) == ([], True)


def test_without_traced_collectives_the_rank_that_stands_elsewhere_is_blamed():
    computes = [STEP, opened("backward", 530, 5)]
    assert verdict(computes, computes, LOADS, computes) == [("hang", [2], "stuck")]
    assert verdict(*[LOADS] * 4) == [("hang", [], "stuck")]


def test_stuck_dead_finished_and_late_news_are_kept_apart():
    old = {"seen_ns": 600 * MS}
    assert verdict(WAITS, WAITS, WAITS, old | {"state": "finished"}) == [("hang", [3], "finished")]
    assert verdict(WAITS, WAITS, WAITS, old | {"state": "dead"}) == [("dead", [3], "dead")]
    assert verdict(WAITS, WAITS, WAITS, old, silence={3: 11}) == [("dead", [3], "silent")]
    assert verdict(*[old | {"state": "finished"}] * 4) == []
    assert verdict(*[old] * 4, silence={3: 29}) == []
    assert verdict(*[old] * 4, silence={3: 31}) == [("data_loss", [3], "telemetry late")]
    everyone = verdict(*[old] * 4, silence=dict.fromkeys(range(4), 600))
    assert everyone == [("data_loss", [0, 1, 2, 3], "telemetry late")]


@pytest.mark.parametrize("state", ["dead", "failed"])
def test_the_first_to_die_is_blamed_and_not_those_that_it_took_along(state):
    def ends(ms, state):
        return {"seen_ns": ms * MS, "state": state}

    (death,) = found(ends(900, "dead"), ends(600, state), ends(700, "failed"), ends(900, "dead"))
    assert (death.kind, death.ranks, death.summary[-19:]) == ("dead", [1], "and 3 more followed")


def test_a_job_that_was_killed_in_a_hang_still_tells_of_it():
    timeline = Timeline().train(5)
    timeline.now = 60_000
    for rank in range(4):
        last = span("data", 500, 60_000, 5) if rank == 1 else collective(596, 60_000, 5, 5)
        timeline.events[rank].append(last | {"flags": EventFlag.UNFINISHED})
    (hang,) = timeline.findings(state=StreamState.DEAD)
    assert hang.summary == (
        "rank 1 was stuck in `data` of step 5 for 60 s, until the job ended;"
        " ranks 0, 2-3 waited in `all_reduce`"
    )


def test_ranks_that_an_imported_set_lacks_are_not_hung():
    timeline = Timeline(2).train(5)
    timeline.events[0].append(collective(596, 60_000, 5, 5, flags=EventFlag.UNFINISHED))
    timeline.now = 60_000
    assert timeline.findings(imported=True, world_size=128, state=StreamState.RUNNING) == []


def test_a_rank_that_tidies_up_after_the_others_have_finished_is_not_hung():
    assert verdict([], *[{"state": "finished"}] * 3, seconds=100) == []


def test_a_job_without_steps_is_past_its_start_after_many_collectives():
    for count, expected in ((3, []), (30, [("hang", [2], "stuck")])):
        timeline, waits = Timeline(), [opened("all_reduce", 596, args=arguments(count))]
        for rank in range(4):
            timeline.events[rank] += [collective(n, n + 1, -1, n) for n in range(count)]
        assert verdict(waits, waits, [], waits, timeline=timeline, step=-1) == expected


def running_beside(seq, *group, name="all_reduce"):
    return opened(name, 540, 5, arguments(seq, *group, **{"async": True}), flags=EventFlag.RANGE)


def waiting_for(seq, *group):
    return opened("wait all_reduce", 596, 5, arguments(seq, *group), "wait")


@pytest.mark.parametrize(
    "left_open",
    [running_beside(5), opened("all_reduce", 499, 4, arguments(5), flags=EventFlag.RANGE)],
)
def test_ranks_that_are_all_stuck_in_data_are_not_told_to_check_the_network(left_open):
    (hang,) = found(*[[*LOADS, left_open]] * 4)
    assert (hang.ranks, hang.phase, "network" in hang.advice) == ([], "data", False)


def test_an_open_wait_names_its_collective():
    waits = [STEP, running_beside(5), waiting_for(5)]
    (hang,) = found(waits, waits, LOADS, waits)
    assert (hang.ranks, hang.evidence["collective"]) == ([2], "all_reduce")


def test_in_a_mesh_the_stalled_rank_is_blamed_though_it_has_started_a_collective_ahead():
    forward = [STEP, opened("forward", 501, 5)]
    ranks = [
        [*forward, waiting_for(0, "tp", [0, 1])],
        [*forward, running_beside(1, "dp", [1, 3], name="all_gather")],
        [*forward, waiting_for(0, "dp", [0, 2])],
        [*forward, waiting_for(0, "tp", [2, 3])],
    ]
    assert verdict(*ranks) == [("hang", [1], "stuck")]
