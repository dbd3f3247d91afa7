"""Which streams are one attempt. The drawn launches know their trainings, and share no code."""

import random
from dataclasses import replace
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ticktrace_analysis.model.attempts import attempts, find
from ticktrace_schemas.status import StreamStatus

SECOND = 10**9
DAY = 86_400
NO_HINTS = {"launch": "", "run": "", "scheduler_step": "", "rendezvous": "", "parent_pid": 0}


def stream(number, started, seen, rank=0, **more):
    """Times are seconds."""
    fields = {"stream": f"{number:016x}", "job": "job", "attempt": "", "rank": rank}
    fields |= {"world_size": 0, "host": "host", "pod": "", "pid": 100 + number, "role": "trainer"}
    fields |= {"state": "finished", "imported": False, "events": 1, "dropped": 0, "hidden": 0}
    fields |= {"started_ns": round(started * SECOND), "seen_ns": round(seen * SECOND), "step": -1}
    return StreamStatus(**fields | more)


def training(first, started, seen, ranks, **more):
    about = {"world_size": len(ranks)} | more
    return [stream(first + at, started, seen, rank, **about) for at, rank in enumerate(ranks)]


def grouped(*streams):
    return [(a.name, sorted(int(s.stream, 16) for s in a.streams)) for a in attempts(streams)]


LAUNCH = st.fixed_dictionaries(
    {
        "sizes": st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=4),
        "has_scheduler": st.booleans(),
        "run_for_each": st.sampled_from([None, "launch", "node", "rank"]),
        "has_rendezvous": st.booleans(),
        "counts_restarts": st.booleans(),
        "has_hints": st.booleans(),
        "waits": st.booleans(),  # for the launch before it to end
    }
)


def play(launches, seed, ahead, simultaneous=False):
    """Each training's streams, with its launch's number. Launches share a few hosts."""
    chance, numbers, trainings = random.Random(seed), count(1), []
    slots, all_ended = chance.sample(range(len(launches)), len(launches)), 0
    for number, launch in enumerate(launches):
        # No two trainings start within 30 s of each other, unless they are `simultaneous`.
        round_seconds = 30 * len(launches)
        now = 0 if simultaneous else 30 * slots[number]
        if launch["waits"]:
            now += (all_ended // round_seconds + 1) * round_seconds
        pool = [f"own-{n}" for n in range(3)] if number == 0 and ahead else list("abcd")
        hosts = chance.sample(pool, 3)
        for restart, (nodes, each) in enumerate(launch["sizes"]):
            seconds = chance.randint(1, 4) * round_seconds
            own = []
            for node, host in enumerate(hosts[:nodes]):
                is_ahead = host.startswith("own") and (ahead == "launch" or node == 0)
                counted = restart if node == 0 else chance.randint(0, restart)
                for rank in range(node * each, (node + 1) * each):
                    about = variables(launch, number, node, rank, counted)
                    about |= {"host": host, "world_size": nodes * each}
                    about["stored_ns"] = (now + seconds) * SECOND
                    started = now + chance.uniform(0, 0.9 if simultaneous else 3) + DAY * is_ahead
                    ended = now + seconds - chance.uniform(6, 9) + DAY * is_ahead
                    own.append(stream(next(numbers), started, ended, rank, **about))
                    if launch["has_hints"] and chance.random() < 0.3:
                        about |= {"parent_pid": own[-1].pid, "role": "worker", "state": "dead"}
                        own.append(stream(next(numbers), started + 1, ended, rank, **about))
            trainings.append((number, own))
            now += seconds
        all_ended = max(all_ended, now)
    return trainings


def variables(launch, number, node, rank, restarts):
    scope = {None: None, "launch": 0, "node": node, "rank": rank}[launch["run_for_each"]]
    run = "" if scope is None else f"20300101-0000{number:02d}-{scope:04x}"
    scheduler = str(700 + number) if launch["has_scheduler"] else ""
    name = scheduler or (run if launch["run_for_each"] == "launch" else "")
    if name and restarts and launch["counts_restarts"]:
        name += f".{restarts}"
    hints = {"launch": scheduler, "run": run}
    hints["parent_pid"] = 9000 + 100 * number + (rank if launch["run_for_each"] == "rank" else 0)
    hints["rendezvous"] = f"head-{number}:29500" if launch["has_rendezvous"] else ""
    return {"attempt": name} | (hints if launch["has_hints"] else NO_HINTS)


def as_sets(groups):
    return {frozenset(each.stream for each in group) for group in groups}


@settings(max_examples=300)
@given(
    st.lists(LAUNCH, min_size=1, max_size=5),
    st.integers(0, 1000),
    st.sampled_from([None, "launch", "node"]),
)
def test_drawn_launches_come_back_as_exactly_their_trainings(launches, seed, ahead):
    trainings = play(launches, seed, ahead)
    streams = [each for _, own in trainings for each in own]
    random.Random(seed).shuffle(streams)
    found = attempts(streams)
    assert as_sets(attempt.streams for attempt in found) == as_sets(own for _, own in trainings)
    assert not any(attempt.is_guess for attempt in found)
    assert all(find(found, attempt.name) is attempt for attempt in found)

    launch_of = {each.stream: attempt.launch for attempt in found for each in attempt.streams}
    for number, launch in enumerate(launches):
        names = {launch_of[own[0].stream] for n, own in trainings if n == number}
        others = {launch_of[own[0].stream] for n, own in trainings if n != number}
        assert not names & others
        if launch["has_scheduler"] or launch["run_for_each"] == "launch":
            assert len(names) == 1


@settings(max_examples=100)
@given(st.lists(LAUNCH, min_size=1, max_size=4), st.integers(0, 1000), st.booleans())
def test_an_attempt_keeps_its_name_as_later_ones_arrive(launches, seed, is_ahead):
    trainings = [own for _, own in play(launches, seed, "launch" if is_ahead else None)]
    trainings.sort(key=lambda own: own[0].started_ns % (DAY * SECOND))
    names = {}
    for known in range(1, len(trainings) + 1):
        for attempt in attempts(each for own in trainings[:known] for each in own):
            key = min(each.stream for each in attempt.streams)
            assert names.setdefault(key, attempt.name) == attempt.name


@settings(max_examples=200)
@given(st.lists(LAUNCH, min_size=2, max_size=4), st.integers(0, 1000))
def test_trainings_that_start_at_once_are_told_apart_or_said_to_be_a_guess(launches, seed):
    launches = [launch | {"waits": False, "has_hints": True} for launch in launches]
    trainings = play(launches, seed, None, simultaneous=True)
    real = as_sets(own for _, own in trainings)
    for attempt in attempts(each for _, own in trainings for each in own):
        ranks = [each.rank for each in attempt.processes]
        assert len(ranks) == len(set(ranks))
        assert attempt.is_guess or as_sets([attempt.streams]) <= real


def test_the_latest_attempt_is_the_one_started_last_whatever_its_name():
    found = grouped(stream(1, 50, 60, attempt="a"), stream(2, 10, 90, attempt="b"))
    assert found == [("b", [2]), ("a", [1])]


def test_a_clock_that_is_ahead_of_the_logs_does_not_make_its_attempt_the_latest():
    ahead = stream(1, DAY + 10, DAY + 20, host="fast", logged_ns=21 * SECOND)
    later = stream(2, 30, 40, logged_ns=41 * SECOND)
    assert grouped(later, ahead) == [("#1", [1]), ("#2", [2])]


def test_without_a_name_a_ranks_next_trainer_begins_an_attempt_and_its_loaders_go_with_it():
    first = stream(1, 10, 20), stream(2, 11, 21, rank=1), stream(3, 12, 13, role="worker")
    second = stream(4, 29, 40, role="worker"), stream(5, 30, 40, rank=1), stream(6, 31, 40)
    assert grouped(*second, *first) == [("#1", [1, 2, 3]), ("#2", [4, 5, 6])]


def test_a_killed_loader_does_not_make_its_job_dead():
    (attempt,) = attempts([stream(1, 1, 2), stream(2, 1, 2, role="worker", state="dead")])
    assert attempt.state == "finished"


def test_ranks_that_the_last_attempt_lacked_belong_to_the_new_one_though_they_start_first():
    second = [stream(2 + n, 30 + n, 50, rank=rank) for n, rank in enumerate([2, 3, 0, 1])]
    assert grouped(stream(1, 10, 20), *second) == [("#1", [1]), ("#2", [2, 3, 4, 5])]


def test_a_rank_that_hangs_on_through_the_restart_stays_in_its_own_attempt():
    first = training(1, 0, 50, [0, 1, 2], attempt="7")
    first[2] = replace(first[2], state="running", seen_ns=200 * SECOND)
    second = training(4, 55, 200, [0, 1, 2], attempt="7")
    assert grouped(*first, *second) == [("7", [1, 2, 3]), ("7#2", [4, 5, 6])]


def test_nodes_that_disagree_about_the_restart_count_are_one_attempt_with_both_names():
    def node(first, started, ranks, name):
        about = {"attempt": name, "launch": "id", "host": f"h{ranks[0]}", "world_size": 4}
        return training(first, started, started + 9, ranks, **about)

    streams = [*node(1, 0, [0, 1], "id"), *node(3, 0, [2, 3], "id")]
    streams += [*node(5, 10, [0, 1], "id"), *node(7, 10, [2, 3], "id.1")]
    assert grouped(*streams) == [("id", [1, 2, 3, 4]), ("id.1", [5, 6, 7, 8])]
    assert find(attempts(streams), "id#2").name == "id.1"


def test_a_first_node_that_calls_itself_localhost_trains_with_those_that_use_its_name():
    first = stream(1, 0, 9, 0, world_size=2, host="a", rendezvous="localhost:23456")
    second = stream(2, 0, 9, 1, world_size=2, host="b", rendezvous="a:23456")
    assert grouped(first, second) == [("#1", [1, 2])]


@pytest.mark.parametrize("hint", ["launch", "rendezvous"])
def test_the_traced_halves_of_two_trainings_are_not_made_one(hint):
    halves = [stream(n, 0, 9, n, world_size=2, host=f"h{n}", **{hint: f"{n}:1"}) for n in (0, 1)]
    assert len(attempts(halves)) == 2


def test_without_hints_trainings_that_start_at_once_are_told_apart_by_their_hosts():
    found = attempts([*training(1, 0, 9, [0, 1], host="a"), *training(3, 0, 9, [0, 1], host="b")])
    assert [({s.host for s in a.streams}, a.is_guess) for a in found] == [
        ({"a"}, False),
        ({"b"}, False),
    ]


def test_trainings_that_nothing_tells_apart_are_guesses():
    found = attempts([*training(1, 0, 9, [0, 1]), *training(3, 0.1, 9, [0, 1])])
    assert [(attempt.ranks, attempt.is_guess) for attempt in found] == [(2, True)] * 2


def test_a_try_that_fails_before_its_first_step_is_an_attempt_of_the_launch():
    failed = stream(1, 0, 5, role="worker", state="failed", attempt="7")
    found = attempts([failed, stream(2, 9, 20, attempt="7")])
    assert [(a.name, a.state, a.launch) for a in found] == [
        ("7", "failed", "7"),
        ("7#2", "finished", "7"),
    ]


def test_a_pod_that_restarts_and_torchrun_without_an_id_each_make_one_launch():
    for hints in ({"pod": "worker-0"}, {"rendezvous": "localhost:1", "parent_pid": 7}):
        found = attempts([stream(1, 0, 5, **hints), stream(2, 9, 20, **hints), stream(3, 30, 40)])
        assert [attempt.launch for attempt in found] == ["#1", "#1", "#3"]


def test_a_name_that_a_user_has_taken_is_not_given_again():
    streams = [stream(n, 10 * n, 10 * n + 5, attempt=a) for n, a in enumerate(["a#2", "a", "a"])]
    assert [name for name, _ in grouped(*streams)] == ["a#2", "a", "a#3"]
