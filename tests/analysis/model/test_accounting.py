import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.timelines import MS, Timeline, brief, collective, span, started, wait
from ticktrace_analysis.model.parts import Part, classify
from ticktrace_analysis.model.step_times import FIGURES, PARTS
from ticktrace_schemas.rows import EventFlag


def parts(*ranks, step=0):
    """By rank, the ms of each part that takes any."""
    timeline = Timeline(len(ranks))
    timeline.events |= enumerate(ranks)
    times = timeline.job().history.times()
    return [
        {part: ms for part in FIGURES if (ms := round(float(times[part][step, rank]) / MS, 3))}
        for rank in range(len(ranks))
    ]


LAYERS = ["checkpoint", "compile", "evaluation", "gc", "forward", "backward", "optimizer", "data"]


@given(st.lists(st.tuples(st.sampled_from(LAYERS), st.integers(0, 30), st.integers(0, 30))))
def test_each_moment_counts_once_for_the_topmost_span(drawn):
    spans = [(name, min(a, b), max(a, b)) for name, a, b in drawn]
    expected = {}
    for moment in range(30):
        over = (name for name, start, end in spans if start <= moment < end)
        name = min(over, key=LAYERS.index, default="other")
        expected[name] = expected.get(name, 0) + 1
    assert parts([span("step", 0, 30, 0), *(span(*one, 0) for one in spans)]) == [expected]


def test_the_last_rank_to_come_shows_the_transfer_and_the_others_wait_for_the_rest():
    early = [span("step", 0, 50, 0), span("forward", 0, 10, 0), collective(10, 50, 0, 0)]
    late = [span("step", 900, 950, 0), span("forward", 900, 945, 0), collective(945, 950, 0, 0)]
    assert parts(early, late) == [
        {"forward": 10, "wait": 35, "transfer": 5},
        {"forward": 45, "transfer": 5},
    ]


def test_a_small_lead_is_not_counted_again_for_each_bucket_of_gradients():
    def rank(lag):
        buckets = [
            collective(lag + 4 * n + 4, 4 * n + 7, 0, n, flags=EventFlag.RANGE) for n in range(20)
        ]
        return [span("step", 0, 83, 0), span("backward", lag, 83, 0), *buckets]

    assert parts(rank(0), rank(2)) == [
        {"backward": 80, "wait": 2, "transfer": 1, "overlapped": 57},
        {"backward": 80, "other": 2, "transfer": 1, "overlapped": 19},
    ]


def test_work_that_goes_on_beside_a_receive_is_the_ranks_own():
    receive = span("recv", 0, 50, 0, category="communication")
    assert parts([span("step", 0, 50, 0), receive, span("forward", 10, 40, 0)]) == [
        {"forward": 30, "wait": 20}
    ]


def test_on_a_device_launches_and_a_wait_for_data_that_it_hides_cost_nothing():
    host = [span("step", 0, 100, 0), span("data", 0, 40, 0), span("forward", 40, 45, 0)]
    device = [
        span("device forward", 50, 80, 0, category="device", tid=9),
        span("device backward", 80, 150, 0, category="device", tid=9),
        collective(140, 150, 0, 0, tid=10),
    ]
    assert parts(host + device) == [{"forward": 30, "backward": 60, "transfer": 10}]


def test_a_kernel_of_nccl_costs_what_it_lasts_beyond_the_other_kernels():
    kernels = [
        span("gemm", 0, 60, 0, category="kernel", tid=7),
        span("ncclDevKernel_AllReduce_Sum", 20, 70, 0, category="kernel", tid=8),
    ]
    assert parts([span("ProfilerStep#0", 0, 100, 0), *kernels]) == [
        {"other": 90, "transfer": 10, "overlapped": 40}
    ]


def test_communication_in_the_gaps_between_kernels_is_exposed():
    kernels = [
        *(span("gemm", start, start + 10, 0, category="kernel", tid=7) for start in (15, 40, 65)),
        span("ncclDevKernel_AllReduce_Sum", 20, 70, 0, category="kernel", tid=8),
    ]
    host = [span("ProfilerStep#0", 0, 100, 0), span("backward", 0, 45, 0)]
    assert parts(host + kernels) == [
        {"backward": 30, "other": 40, "transfer": 30, "overlapped": 20}
    ]


def on_ascend(name, start, end):
    return span(name, start, end, 0, category="", tid=5)


def test_hccl_costs_what_no_computing_hides_and_is_matched_within_its_group():
    def rank(group, start):
        return [
            span("ProfilerStep#0", 0, 100, 0),
            on_ascend("Computing", 0, start + 5),
            on_ascend(f"hcom_allReduce__{group}_0_1", start, 90),
            on_ascend("Communication", start, 90),
            on_ascend("Communication(Not Overlapped)", start + 5, 90),
        ]

    assert parts(rank(111, 20), rank(111, 60), rank(222, 10)) == [
        {"other": 35, "wait": 35, "transfer": 30, "overlapped": 5},
        {"other": 75, "transfer": 25, "overlapped": 5},
        {"other": 25, "transfer": 75, "overlapped": 5},
    ]


def test_ascends_communication_counts_whatever_its_operator_is_named():
    device = [on_ascend("Default/AllReduce-op5_0", 10, 40), on_ascend("Communication", 10, 40)]
    own = span("Communication", 50, 60, 0, category="user")
    assert parts([span("step", 0, 100, 0), own, *device]) == [{"other": 70, "wait": 30}]


def test_the_time_between_steps_belongs_to_the_next_unless_it_is_an_evaluation():
    steps = [span("step", 0, 10, 0), span("step", 50, 60, 1)]
    loading = [*steps, span("data", 10, 45)]
    evaluating = [*steps, span("evaluation", 12, 20), span("evaluation", 30, 40)]
    saving = [*evaluating, span("checkpoint", 42, 48)]
    assert parts(loading, evaluating, saving, step=1) == [
        {"data": 35, "other": 15},
        {"evaluation": 40, "other": 10},
        {"evaluation": 34, "checkpoint": 6, "other": 10},
    ]


def test_an_update_that_has_the_length_of_its_step_stands_for_that_step():
    update = span("Optimizer.step#SGD.step", 45, 50, 0, args=f'{{"step_ns":{50 * MS}}}')
    assert parts([span("data", 0, 10, 0), update]) == [{"data": 10, "optimizer": 5, "other": 35}]


def test_spans_of_unrelated_names_are_no_pause():
    names = "autograd::engine::evaluate_function: X", "activation checkpoint", "evaluator"
    timeline = Timeline().train(40, lambda step, rank: dict.fromkeys(names, 10 * (rank == 1)))
    assert brief(timeline.findings()) == [("straggler", [1], "other")]


@pytest.mark.parametrize(
    ("part", "names"),
    [
        (Part.CHECKPOINT, ["checkpoint", "save_checkpoint", "save_model", "checkpoint-40", "save"]),
        (Part.EVALUATION, ["eval", "evaluate", "Validation", "eval_loop", "validation epoch 3"]),
        (Part.COMPILE, ["compile", "Compilation"]),
        (Part.NONE, ["checkpoint_layer_3", "eval_loss", "compile_mask", "save_activations"]),
    ],
)
def test_a_pause_is_known_by_its_whole_name(part, names):
    assert {classify("user", name)[0] for name in names} == {part}


ANY_SPAN = [
    *(lambda a, b, seq, name=name: span(name, a, b, 0) for name in (*LAYERS, "rollout", "graph")),
    lambda a, b, seq: span("device backward", a, b, 0, category="device", tid=9),
    lambda a, b, seq: span("wait for worker", a, b, 0, category="wait"),
    lambda a, b, seq: span("save capture", a, b, 0),
    lambda a, b, seq: collective(a, b, 0, seq),
    lambda a, b, seq: collective(a, b, 0, seq, "recv"),
    lambda a, b, seq: started(a, b, 0, seq),
    lambda a, b, seq: wait(a, b, 0, seq),
]
MOMENT = st.integers(0, 40)
ANY_RANK = st.lists(st.tuples(st.sampled_from(ANY_SPAN), MOMENT, MOMENT, st.integers(0, 2)))


@given(ANY_RANK, ANY_RANK)
def test_the_parts_add_up_to_the_wall_time_whatever_the_spans_are(first, second):
    ranks = [
        [span("step", 0, 30, 0), *(make(min(a, b), max(a, b), seq) for make, a, b, seq in drawn)]
        for drawn in (first, second)
    ]
    for of_rank in parts(*ranks):
        assert min(of_rank.values()) > 0
        assert sum(of_rank.get(part, 0) for part in PARTS) == pytest.approx(30, abs=0.005)


def test_a_collective_that_the_backward_pass_hides_costs_nothing():
    hidden = [span("step", 0, 100, 0), span("backward", 0, 100, 0), started(10, 87, 0, 0)]
    assert parts(hidden, hidden) == [{"backward": 100, "overlapped": 77}] * 2


def test_transfer_is_the_least_time_that_a_ranks_waits_add_up_to():
    common = [span("step", 0, 100, 0), span("backward", 0, 100, 0), started(10, 90, 0, 0)]
    twice = [*common, wait(50, 54, 0, 0), wait(84, 90, 0, 0)]
    assert parts([*common, wait(60, 90, 0, 0)], twice) == [
        {"backward": 70, "wait": 20, "transfer": 10, "overlapped": 50},
        {"backward": 90, "transfer": 10, "overlapped": 70},
    ]
    assert parts([*common, wait(60, 90, 0, 0)], common)[0]["wait"] == 30


def test_one_wait_for_several_collectives_has_their_transfer_once():
    def rank(ready):
        both = [each for n in (0, 1) for each in (started(ready, 50, 0, n), wait(ready, 50, 0, n))]
        return [span("step", 0, 50, 0), span("backward", 0, 50, 0), *both]

    assert parts(rank(10), rank(45)) == [
        {"backward": 10, "wait": 35, "transfer": 5},
        {"backward": 45, "transfer": 5},
    ]


def test_a_devices_wait_counts_inside_its_phases_and_outside_them():
    host = [span("step", 0, 100, 0), span("backward", 0, 5, 0), span("data", 70, 100, 0)]
    device = [span("device backward", 0, 60, 0, category="device", tid=9)]
    for seq, (start, end) in enumerate([(50, 60), (80, 90)]):
        device += [started(20, end, 0, seq, tid=10), wait(start, end, 0, seq, tid=10)]
    assert parts(host + device) == [
        {"backward": 50, "data": 20, "other": 10, "transfer": 20, "overlapped": 50}
    ]


def test_each_of_a_devices_tensor_parallel_reductions_blocks():
    device = [
        span("device forward", 0, 40, 0, category="device", tid=9),
        span("device backward", 40, 80, 0, category="device", tid=9),
        *(collective(20 * n + 15, 20 * n + 20, 0, n, tid=10) for n in range(4)),
    ]
    assert parts([span("step", 0, 80, 0), *device]) == [
        {"forward": 30, "backward": 30, "transfer": 20}
    ]


def test_a_pipelines_bubble_is_waiting_though_both_ends_of_a_message_are_blocked():
    def stage(name):
        messages = [collective(0, 40, 0, 0, name, "0>1"), collective(50, 51, 0, 1, name, "0>1")]
        return [span("step", 0, 60, 0), *messages]

    assert parts(stage("send"), stage("recv")) == [{"other": 19, "wait": 39, "transfer": 2}] * 2


def test_a_barrier_in_a_checkpoint_is_waiting_and_its_transfer_stays_in_the_checkpoint():
    def rank(ready):
        barrier = collective(ready, 100, 0, 0, "barrier")
        return [span("step", 0, 100, 0), span("checkpoint", 10, 100, 0), barrier]

    assert parts(rank(98), rank(11)) == [
        {"other": 10, "checkpoint": 90},
        {"other": 10, "checkpoint": 3, "wait": 87},
    ]


def test_a_checkpoint_that_another_thread_writes_is_no_pause():
    spans = [span("step", 0, 50, 0), span("forward", 0, 50, 0), span("checkpoint", 0, 40, 0, tid=2)]
    assert parts(spans) == [{"forward": 50}]


def test_generation_runs_from_its_first_pass_to_its_last_also_beside_a_timed_device():
    passes = [span("rollout", start, start + 5, 0) for start in (10, 30, 55)]
    device = span("device forward", 70, 90, 0, category="device", tid=9)
    assert parts([span("step", 0, 100, 0), *passes, span("gc", 20, 22, 0), device]) == [
        {"rollout": 48, "gc": 2, "forward": 20, "other": 30}
    ]
