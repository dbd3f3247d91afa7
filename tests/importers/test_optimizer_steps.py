"""The steps of a PyTorch trace that has no `ProfilerStep`."""

import json

import pytest

SGD = "Optimizer.step#SGD.step"
ADAM = "Optimizer.step#Adam.step"
BACKWARD = "autograd::engine::evaluate_function: MmBackward0"


def span(name, start_us, end_us, **more):
    return {"ph": "X", "name": name, "tid": 1, "ts": start_us, "dur": end_us - start_us} | more


def in_a_row(*names):
    return [span(name, 10 * n, 10 * n + 5) for n, name in enumerate(names)]


def test_a_step_runs_from_one_update_to_the_end_of_the_next_and_adds_no_event(load):
    given = [
        span("profiler", 0, 900, tid=9),
        span("forward", 100, 150),
        span(SGD, 180, 200, args={"External id": 7}),
        span(SGD, 210, 215, tid=7, cat="gpu_user_annotation"),
        span("forward", 250, 300),
        span(SGD, 480, 500),
        span("after the last", 500, 510),
    ]
    found = load(given)
    assert [event["name"] for event in found] == [event["name"] for event in given]
    assert [event["step"] for event in found] == [-1, 0, 0, 1, 1, 1, -1]
    assert {n: json.loads(event["args"]) for n, event in enumerate(found) if event["args"]} == {
        2: {"External id": 7, "step_ns": 100_000},
        5: {"step_ns": 300_000},
    }


@pytest.mark.parametrize(
    "step",
    [
        [BACKWARD, BACKWARD, SGD],
        [BACKWARD, SGD, ADAM],
        [BACKWARD, SGD, SGD],
        [BACKWARD, SGD, BACKWARD, ADAM],
        [SGD, ADAM],
    ],
    ids=["accumulation", "two optimizers", "two of a class", "each with a pass", "no pass"],
)
def test_the_updates_of_one_iteration_are_one_step(load, step):
    found = load(in_a_row(*step * 3))
    assert [event["step"] for event in found] == [n for n in range(3) for _ in step]


def test_an_optimizer_inside_another_and_a_closures_pass_belong_to_the_outer_update(load):
    def step(at):
        return [span(BACKWARD, at + 1, at + 2), span(SGD, at + 3, at + 4), span(ADAM, at, at + 5)]

    found = load([*step(0), *step(10)])
    assert [event["step"] for event in found] == [0, 0, 0, 1, 1, 1]
    assert [event["name"] for event in found if event["args"]] == [ADAM, ADAM]


def test_steps_that_the_file_marks_come_first(load):
    found = load([*in_a_row(SGD, SGD), span("ProfilerStep#7", 0, 20)])
    assert {(event["step"], event["args"]) for event in found} == {(7, "")}


def test_updates_on_several_threads_give_no_steps(load):
    assert {event["step"] for event in load([span(SGD, 0, 1), span(SGD, 2, 3, tid=2)])} == {-1}
