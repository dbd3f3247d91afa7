from tests.support.batches import converted
from ticktrace_analysis.attempts import attempts
from ticktrace_schemas.rows import Role, State
from ticktrace_schemas.status import reports


def stream(number, started, seen, rank=0, role=Role.TRAINER, state=State.FINISHED, attempt=""):
    times = {"started_ns": started * 10**9, "seen_ns": seen * 10**9}
    return next(
        reports(
            converted(stream=number, rank=rank, role=role, state=state, attempt=attempt, **times)
        )
    )


def grouped(*streams):
    return [(a.name, sorted(int(s.stream, 16) for s in a.streams)) for a in attempts(streams)]


def test_the_latest_attempt_is_the_one_started_last_whatever_its_name():
    found = grouped(stream(1, 50, 60, attempt="a"), stream(2, 10, 90, attempt="b"))
    assert found == [("b", [2]), ("a", [1])]


def test_without_a_name_a_ranks_next_trainer_begins_a_run_and_its_loaders_go_with_it():
    first = stream(1, 10, 20), stream(2, 11, 21, rank=1), stream(3, 12, 13, role=Role.WORKER)
    second = stream(4, 29, 40, role=Role.WORKER), stream(5, 30, 40, rank=1), stream(6, 31, 40)
    assert grouped(*second, *first) == [("#1", [1, 2, 3]), ("#2", [4, 5, 6])]


def test_trainers_that_overlap_are_one_run_and_a_lost_host_does_not_join_two():
    running = State.RUNNING
    found = grouped(
        stream(1, 10, 20, state=running), stream(2, 21, 30, state=running), stream(3, 90, 95)
    )
    assert found == [("#1", [1, 2]), ("#2", [3])]


def test_a_killed_loader_does_not_make_its_job_dead():
    (attempt,) = attempts([stream(1, 1, 2), stream(2, 1, 2, role=Role.WORKER, state=State.DEAD)])
    assert attempt.state == "finished"


def test_ranks_that_the_last_run_lacked_belong_to_the_new_one_though_they_start_first():
    second = [stream(2 + n, 30 + n, 50, rank=rank) for n, rank in enumerate([2, 3, 0, 1])]
    assert grouped(stream(1, 10, 20), *second) == [("#1", [1]), ("#2", [2, 3, 4, 5])]
