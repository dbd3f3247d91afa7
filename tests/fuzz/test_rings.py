import threading
from collections import Counter
from contextlib import closing

import pytest

from tests.fuzz.mutations import overwrite, rounds
from ticktrace._shared import layout
from ticktrace_cli.workers import wiring
from ticktrace_schemas import metrics
from ticktrace_schemas.topics import Topic
from ticktrace_shipper import anchors

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
JOB = """
    import os
    with ticktrace.step(), ticktrace.span("open", text="x" * 300, more=1):
        ticktrace.mark("m", a=1); ticktrace.counter("c", 2)
        ticktrace.flow_start(1); ticktrace.flow_end(1)
        with ticktrace.collective("c", ranks=[0, 1]): pass
        os._exit(0)
    """
IN_USE = [
    (0, 160),
    (layout.ANCHORS_AT, 96),
    (layout.SLOTS_AT, 2 * layout.SLOT_SIZE),
    (layout.NAMES_AT, 300),
    (layout.EVENTS_AT, 5 * layout.EVENT_SIZE),
    (layout.file_size(16, 0), 50),
    (layout.file_size(16, 1 << 18), 30),
]


@pytest.mark.slow
def test_a_damaged_ring_is_shipped_or_named_and_never_stops_the_shipper(trainer, monkeypatch):
    monkeypatch.setattr(anchors.TickCounter, "measure", lambda counter: None)
    trainer.run(trainer.script(JOB), TICKTRACE_RING_EVENTS="16")
    (path,) = trainer.rings.glob("*.ring")
    whole, outcomes, stopping = path.read_bytes(), Counter(), threading.Event()
    stopping.set()
    for chance in rounds(400):
        at, size = chance.choice(IN_USE)
        data = overwrite(chance, whole, range(at, at + size))
        path.unlink(missing_ok=True)
        path.write_bytes(data[: chance.randrange(len(data))] if chance.random() < 0.03 else data)
        shipper = wiring.shipper(trainer.settings)
        shipper.run(stopping)
        assert path.exists() == bool(shipper.stats.counts[metrics.BAD_RECORDS])
        outcomes[path.exists()] += 1
    assert min(outcomes[True], outcomes[False]) > 20
    trainer.command("serve", "--drain")
    with closing(trainer.settings.open_log()) as log:
        assert len(log.bounds(Topic.DEAD_LETTERS)[0]) < outcomes[False] / 2
