from contextlib import closing

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.batches import converted, event, plain
from tests.support.deployment import eventually
from tests.support.summaries import in_pieces, summaries
from tests.support.timelines import MS, Timeline, collective, counter, span
from ticktrace_processors import summarize
from ticktrace_processors.summarize import Summarize
from ticktrace_schemas import codec, metrics
from ticktrace_schemas.rows import StreamRole, StreamState
from ticktrace_schemas.stage import Delivery
from ticktrace_schemas.steps import STEP, Steps
from ticktrace_schemas.topics import Topic
from ticktrace_transport import tail
from ticktrace_transport.log import LogEntry

TRAINER = {"role": StreamRole.TRAINER}


def rows_of(made, *columns):
    rows = Steps.join([summary.steps for summary in made]).rows
    return list(zip(*(rows[name].tolist() for name in columns), strict=True))


def whole_rows(made):
    return set(rows_of(made, *(name for name in STEP.names if name not in ("attempt", "host"))))


def test_a_row_has_the_parts_of_its_step_and_the_list_of_its_collectives():
    spans = [
        span("forward", 0, 30, 7),
        collective(30, 40, 7, seq=4, group="tensor", ranks=[0, 1]),
        collective(50, 51, 7, seq=9),
        span("step", 0, 60, 7),
    ]
    (summary,) = summaries(Summarize(1), converted(*spans, rank=3, **TRAINER))
    columns = ("rank", "step", "duration_ns", "forward_ns", "blocked_ns", "other_ns")
    assert rows_of([summary], *columns) == [(3, 7, 60 * MS, 30 * MS, 11 * MS, 19 * MS)]
    calls = summary.steps.collectives
    groups = [summary.steps.strings[number] for number in calls["group"]]
    assert groups == ['{"group":"tensor","ranks":[0,1]}', '{"group":"world","ranks":null}']
    assert (calls["seq"].tolist(), calls["offset_ns"].tolist()) == ([4, 9], [30 * MS, 50 * MS])
    assert calls["blocking_ns"].tolist() == [10 * MS, MS]


@settings(max_examples=25)
@given(st.integers(1, 40), st.lists(st.integers(0, 60), max_size=4))
def test_the_rows_are_the_same_however_events_are_batched_and_whenever_the_worker_dies(
    size, deaths
):
    timeline = Timeline(2).train(60, lambda step, rank: {"checkpoint": 9} if step % 7 == 0 else {})
    batches = list(in_pieces(timeline, size))
    stage, made = Summarize(1), []
    for offset, batch in enumerate(batches):
        deliveries = [Delivery(0, offset, 0, batch)]
        if offset * 60 // len(batches) in deaths:
            committed = stage.oldest_held_offset(0)
            again = range(offset if committed is None else committed, offset + 1)
            stage, deliveries = (
                Summarize(1),
                [Delivery(0, each, 0, batches[each]) for each in again],
            )
        made += [output.message for output in stage.process(deliveries)]
        stage.close()
    at_once = summaries(Summarize(1), timeline.batch(0), timeline.batch(1))
    assert whole_rows(made) == whole_rows(at_once)
    assert len(whole_rows(made)) == 120


def device_step(step):
    """The device runs half a step behind, so its spans come after the step's own."""
    start = 100 * step
    return [
        span("step", start, start + 100, step),
        span("device forward", start + 50, start + 80, step, category="device", tid=9),
        collective(start + 130, start + 140, step, step, tid=10),
        span("device backward", start + 80, start + 140, step, category="device", tid=9),
    ]


def test_a_step_on_a_device_is_closed_when_the_device_has_gone_on():
    stage, events = Summarize(1), [each for step in range(4) for each in device_step(step)]
    closed = []
    for index, each in enumerate(events):
        made = summaries(stage, converted(each, first=index, **TRAINER))
        closed += [(index, *row) for row in rows_of(made, "step", "backward_ns", "blocked_ns")]
    # Before any of a device's spans has come, the first step is closed by its own, and revised.
    assert closed[0] == (0, 0, 0, 0)
    assert closed[-3:] == [
        (3, 0, 50 * MS, 10 * MS),
        (9, 1, 50 * MS, 10 * MS),
        (13, 2, 50 * MS, 10 * MS),
    ]
    ended = converted(first=len(events), state=StreamState.FINISHED, **TRAINER)
    assert rows_of(summaries(stage, ended), "step", "backward_ns") == [(3, 50 * MS)]


def test_a_late_span_revises_its_row():
    stage = Summarize(1)
    first = summaries(stage, converted(span("step", 0, 100, 0), **TRAINER))
    second = summaries(stage, converted(span("backward", 10, 40, 0, tid=2), first=1, **TRAINER))
    assert rows_of(first + second, "index", "revision", "backward_ns") == [
        (0, 0, 0),
        (0, 1, 30 * MS),
    ]


def test_only_evidence_is_passed_on_until_a_rank_stands_still():
    timeline, stage = Timeline(1).train(3), Summarize(1)
    counter(timeline, 0, "training loss", 0.5, 300, 3, category="loss")
    timeline.events[0] += [event("w", 300 * MS, kind="probe", step=3), span("data", 300, 301, 3)]
    (running,) = summaries(stage, timeline.batch(0, state=StreamState.RUNNING))
    assert [each["name"] for each in plain(running.evidence)] == ["data", "w"]  # with its first
    assert running.last_spans is None
    count = len(timeline.events[0])
    (still,) = summaries(stage, converted(first=count, seen_ns=9000 * MS, **TRAINER))
    assert [(each["name"], each["step"]) for each in plain(still.last_spans)][-2:] == [
        ("step", 2),
        ("data", 3),
    ]


def test_a_large_summary_is_split_into_records_that_fit(monkeypatch):
    monkeypatch.setattr(codec, "MAX_BATCH_BYTES", 4000)
    timeline = Timeline(4).train(100)
    batches = [Delivery(0, rank, 0, timeline.batch(rank)) for rank in range(4)]
    (output,) = Summarize(1).process(batches)
    values = codec.encode(Topic.STEPS, output.message)
    assert len(values) > 10
    assert max(map(len, values)) < 4000
    assert whole_rows([codec.decode(Topic.STEPS, value) for value in values]) == whole_rows(
        [output.message]
    )


def test_above_its_cap_it_lets_go_of_spans_and_leaves_their_step_to_the_store(monkeypatch):
    monkeypatch.setattr(summarize, "MAX_SPANS", 10)
    stage = Summarize(1)
    made = summaries(
        stage, converted(*(span("forward", n, n + 1, 0) for n in range(20)), **TRAINER)
    )
    steps = span("step", 0, 30, 0), span("step", 30, 40, 1)
    made += summaries(stage, converted(*steps, first=20, **TRAINER))
    assert rows_of(made, "step") == [(1,)]
    assert {each.metric: each.value for each in stage.samples()}[metrics.SPANS_EVICTED] == 20


def test_added_to_a_deployment_it_begins_near_the_end_of_what_is_there(either):
    either.command("topics", "create", "--partitions", "1")
    with closing(either.settings.open_log()) as log:
        batches = (converted(span("step", n, n + 1, n), first=n, **TRAINER) for n in range(1000))
        log.append([LogEntry(Topic.TIMELINE, 0, *codec.encode(Topic.TIMELINE, b)) for b in batches])
        either.worker("process", "summarize")
        eventually(lambda: not tail.lag_after(log, "summarize", Topic.TIMELINE, 0))
        made = [summary for _, summary in tail.read_to_end(log, Topic.STEPS, [0])]
    assert rows_of(made, "step") == [(step,) for step in range(401, 1000)]


def test_a_collective_without_a_group_has_no_number_in_any_batch():
    batches = [
        converted(
            span("gloo:all_reduce", 0, 5, 0), span("step", 0, 9, 0), stream=n, rank=n, **TRAINER
        )
        for n in (1, 2)
    ]
    (summary,) = summaries(Summarize(1), *batches)
    assert summary.steps.collectives["seq"].tolist() == [-1, -1]


def test_a_very_long_step_is_held_in_few_pieces_and_for_some_hours():
    now = [0]
    stage = Summarize(1, clock=lambda: now[0])

    def feed(each, seconds):
        made = summaries(stage, converted(each, first=now[0] // seconds, **TRAINER))
        now[0] += seconds
        stage.poll()
        return made

    for second in range(300):
        feed(span("forward", second, second + 1, 0), 1)
    assert len(stage._jobs["job"]._open.chunks) < 70
    assert rows_of(feed(span("step", 0, 300, 0), 1), "forward_ns") == [(300 * MS,)]

    stage, now[0] = Summarize(1, clock=lambda: now[0]), 0
    for number in range(150):
        feed(span("forward", number, number + 1), 500)
    assert {each.metric: each.value for each in stage.samples()}[metrics.SPANS_HELD] < 50
