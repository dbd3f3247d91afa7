"""Each kind of finding that the release had is what `report` calls its fault today."""

import json
import random
from functools import partial

import pytest

from tests.compatibility import release
from tests.compatibility.changelog import assert_none_lost
from tests.support import ascend

pytestmark = pytest.mark.slow

RANKS = range(4)
USUAL_MS = {"data": 1, "gc": 0, "forward": 30, "backward": 60, "optimizer": 5}


def import_steps(extra_ms, deployment, stage_of=None):
    """Imports 80 steps that end in an all-reduce. `extra_ms(step, rank)` lengthens their phases."""
    spans = {rank: [] for rank in RANKS}

    def add_span(rank, name, start_ms, end_ms, category="model", **args):
        span = {"ph": "X", "name": name, "cat": category, "pid": 1, "tid": 1, "args": args}
        spans[rank].append(span | {"ts": start_ms * 1000, "dur": (end_ms - start_ms) * 1000})

    start_ms = 0
    for step in range(80):
        ready_ms = dict.fromkeys(RANKS, start_ms)
        for rank in RANKS:
            for phase, usual_ms in USUAL_MS.items():
                duration_ms = usual_ms + extra_ms(step, rank).get(phase, 0)
                add_span(rank, phase, ready_ms[rank], ready_ms[rank] + duration_ms, step=step)
                ready_ms[rank] += duration_ms
        end_ms = max(ready_ms.values()) + 4
        for rank in RANKS:
            group = {
                "group": "data",
                "ranks": stage_of(rank) if stage_of else [*RANKS],
                "seq": step,
            }
            if stage_of:
                name = "send" if 0 in stage_of(rank) else "recv"
                add_span(rank, name, ready_ms[rank], ready_ms[rank] + 1, "communication", step=step)
            add_span(rank, "all_reduce", ready_ms[rank], end_ms, "collective", step=step, **group)
            add_span(rank, "step", start_ms, end_ms, step=step)
        start_ms = end_ms
    import_files({f"rank{rank}.json": json.dumps(spans[rank]) for rank in RANKS}, deployment)


def import_files(texts, deployment):
    for name, text in texts.items():
        (deployment.folder / name).write_text(text)
    deployment.command("import", "--job=train", "--files=none", "--parallel=1", *texts)


def run_two_ranks(statement, deployment, **variables):
    """Both run this statement in each of their steps."""
    source = "import os\nrank = int(os.environ['RANK'])\n"
    source += f"for step in ticktrace.steps(range(20)):\n    {statement}"
    for rank in ("0", "1"):
        identity = {"RANK": rank, "WORLD_SIZE": "2", "TICKTRACE_ATTEMPT": "first"}
        script = deployment.script(source)
        deployment.run(script, TICKTRACE_SHIPPER="external", **identity, **variables)
    deployment.command("serve", "--drain", "--files=none")


def unequal_work(step, rank):
    extra_ms = random.Random(f"{step} {rank}").randrange(30)
    return {"forward": extra_ms, "backward": 2 * extra_ms}


def one_long_stall(step, rank):
    return {"data": 20_000} if (step, rank) == (40, 1) else {}


FAULTS = {
    "straggler": partial(import_steps, lambda step, rank: {"forward": 40} if rank == 2 else {}),
    "stage_imbalance": partial(
        import_steps,
        lambda step, rank: {"forward": 60} if rank >= 2 else {},
        stage_of=lambda rank: [2, 3] if rank >= 2 else [0, 1],
    ),
    "sequence_imbalance": partial(import_steps, unequal_work),
    "gc_pauses": partial(import_steps, lambda step, rank: {"gc": 40} if rank == step % 4 else {}),
    "input_starvation": partial(import_steps, lambda step, rank: {"data": 40}),
    "slowdown": partial(import_steps, lambda step, rank: {"forward": 40} if step >= 40 else {}),
    "cpu_saturation": partial(
        import_files,
        {
            "device_queue_profiling_0.txt": ascend.queue([4] * 10),
            "minddata_cpu_utilization_0.json": ascend.cpu(5, 5, 5, 5),
        },
    ),
    "hang": partial(import_steps, one_long_stall),
    "dead": partial(run_two_ranks, "if (rank, step) == (1, 9): os._exit(0)"),
    "non_finite": partial(run_two_ranks, "ticktrace.probe('loss', float('nan'))"),
    "divergence": partial(run_two_ranks, "ticktrace.probe('weight', rank, replicated=True)"),
    "data_loss": partial(run_two_ranks, "ticktrace.mark('m')", TICKTRACE_RING_EVENTS="16"),
}


def test_every_kind_of_the_release_has_a_fault_here():
    rows = release.table(release.page("diagnosis"), "Kind", "Means")
    documented = {kind for kinds, _ in rows for kind in release.code_spans(kinds)}
    assert documented == set(release.declarations()["finding_kinds"]) == set(FAULTS)


@pytest.mark.parametrize("kind", FAULTS)
def test_the_fault_is_reported_as_its_kind(local, kind):
    FAULTS[kind](local)
    report = json.loads(local.command("report", "--job=train", "--json").stdout)
    assert_none_lost({kind} - {finding["kind"] for finding in report["findings"]})
