"""Four ranks compute for 60 ms and then wait, in steps of 200 ms."""

import pytest

from tests.support.timelines import Timeline, arguments, brief, span
from ticktrace_analysis.model.group_roles import role_in_name

IN_FORWARD = 10
BETWEEN_PHASES = 190


def job(communication, forward_ms=lambda rank: 60):
    """`communication(rank)` has, for each call: its name, time, group, ranks and more arguments."""
    timeline = Timeline()
    for step in range(30):
        start = 200 * step
        for rank in range(4):
            end = start + forward_ms(rank)
            timeline.events[rank] += [
                span("step", start, start + 200, step),
                span("forward", start, end, step),
            ]
            for name, at, group, ranks, more in communication(rank):
                args = arguments(step, group, ranks, **{"bytes": 10**6} | more)
                since = start + at if at == IN_FORWARD else end
                made = span(name, since, start + at + 1, step, category="collective", args=args)
                timeline.events[rank].append(made)
    timeline.now = 6000
    return timeline


def roles(timeline):
    layout = timeline.job().layout
    return {layout.role(group) for group in layout.groups}


def messages(pairs, at):
    def of_rank(rank):
        return [
            ("send" if rank == pair[0] else "recv", at, "world {}>{}".format(*pair), pair, {})
            for pair in pairs
            if rank in pair
        ]

    return of_rank


def in_pairs(rank):
    return [("all_reduce", BETWEEN_PHASES, "1", [rank // 2 * 2, rank // 2 * 2 + 1], {})]


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("mesh_tp 3", "tensor"),
        ("mesh_dp_shard_cp 7", "data"),
        ("TENSOR_MODEL_PARALLEL_GROUP 4", "tensor"),
        ("PIPELINE_MODEL_PARALLEL_GROUP 9", "pipeline"),
        ("EXPERT_DATA_PARALLEL_GROUP 2", "data"),
        ("EXPERT_MODEL_PARALLEL_GROUP 5", "expert"),
        ("CONTEXT_PARALLEL_GROUP 6", "context"),
        ("EMBEDDING_GROUP 8", None),
        ("world", None),
    ],
)
def test_a_groups_name_says_its_role(name, role):
    assert role_in_name(name) == role


@pytest.mark.parametrize(
    ("name", "at", "more", "role"),
    [
        ("all_reduce", BETWEEN_PHASES, {}, "data"),
        ("all_reduce", BETWEEN_PHASES, {"mesh_dim": "tp"}, "tensor"),
        ("all_reduce", IN_FORWARD, {}, "tensor"),
        ("all_to_all", IN_FORWARD, {}, "expert"),
        ("barrier", BETWEEN_PHASES, {}, None),
    ],
)
def test_a_group_has_the_role_of_its_mesh_dimension_or_else_of_its_use(name, at, more, role):
    assert roles(job(lambda rank: [(name, at, "world", None, more)])) == {role}


def test_messages_are_a_pipelines_unless_they_go_round_inside_the_forward_pass():
    chain = [(0, 1), (1, 2), (2, 3)]
    assert roles(job(messages(chain, BETWEEN_PHASES))) == {"pipeline"}
    assert roles(job(messages(chain, IN_FORWARD))) == {"pipeline"}
    assert roles(job(messages([*chain, (3, 0)], IN_FORWARD))) == {"context"}


def test_a_slow_pair_of_ranks_is_a_stage_only_in_a_pipeline():
    def slow_pair(rank):
        return 150 if rank >= 2 else 60

    def with_a_loss(rank):
        return [*in_pairs(rank), ("all_reduce", BETWEEN_PHASES, "world", None, {"bytes": 4})]

    def with_a_pipeline(rank):
        return with_a_loss(rank) + messages([(0, 2), (1, 3)], BETWEEN_PHASES)(rank)

    assert brief(job(with_a_loss, slow_pair).findings()) == [("straggler", [2, 3], "forward")]
    assert brief(job(with_a_pipeline, slow_pair).findings())[0][:2] == ("stage_imbalance", [2, 3])
    assert job(in_pairs, slow_pair).findings() == []


def test_messages_among_other_traffic_of_no_named_group_make_a_pipeline():
    timeline = job(in_pairs, forward_ms=lambda rank: 150 if rank > 1 else 60)
    for step in range(30):
        for events in timeline.events.values():
            start = 200 * step + 195
            for name in ("forward-send", "clip"):
                events.append(span(name, start, start + 1, step, category="communication"))
    assert [(each.kind, each.ranks) for each in timeline.findings()] == [
        ("stage_imbalance", [2, 3])
    ]
