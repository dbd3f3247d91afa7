"""Writes a folder of every stored format: `python -m tests.golden.make tests/golden/NAME`.

Run it when a format gets a new version, with a new name. A folder that exists never changes.
"""

import gzip
import json
import shutil
import sqlite3
import sys
import tempfile
import textwrap
from contextlib import closing
from pathlib import Path

from tests.golden.test_golden import INCIDENT, ROWS, SMALL, TOPICS
from tests.support.deployment import Deployment
from ticktrace_schemas import codec
from ticktrace_schemas.topics import Topic
from ticktrace_shipper import spool
from ticktrace_transport import tail

JOB = """
    import os
    for n in ticktrace.steps(range(2)):
        with ticktrace.span("forward", "model", tokens=4096, text="é😀"):
            ticktrace.flow_start(n); ticktrace.flow_end(n)
        with ticktrace.collective("all_reduce", ranks=[0, 1]):
            ticktrace.counter("loss", 0.5); ticktrace.mark("checkpoint")
    with ticktrace.span("killed", path="x" * 300):
        os._exit(3)
    """


def pack(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(gzip.compress(source.read_bytes(), mtime=0))


def make(target, deployment):
    (records := target / "records").mkdir(parents=True)
    identity = {
        "JOB": "golden",
        "ATTEMPT": "1",
        "HOST": "host",
        "RING_EVENTS": "32",
        "SHIPPER": "external",
    }
    variables = {f"TICKTRACE_{name}": value for name, value in identity.items()}
    command = [sys.executable, "-c", "import ticktrace" + textwrap.dedent(JOB)]
    for rank, writer in enumerate(["c", "python"]):
        deployment.run(command, 3, RANK=str(rank), TICKTRACE_WRITER=writer, **variables)
    for ring in deployment.rings.glob("*.ring"):
        pack(ring, target / "rings" / f"{ring.name}.gz")
    deployment.command("ship", "--drain")
    with closing(deployment.settings.open_log()) as log:
        values = [record.value for record, _ in tail.read_to_end(log, Topic.RAW, [0])]
        spool.write(target / "spool", values, 1 << 20, None)
        (records / "raw.v2").write_bytes(*values)
        deployment.command("process", "convert", "--drain")
        with closing(sqlite3.connect(copy := deployment.folder / "copy.sqlite")) as other:
            log._open().backup(other)
        pack(copy, target / "log" / "ticktrace.sqlite.gz")
        halves = tail.read_to_end(log, Topic.HALVES, [0])
        (records / "events.v2").write_bytes(next(halves)[0].value)
    for name, message in (SMALL | {"incident.v1": INCIDENT}).items():
        (records / name).write_bytes(*codec.encode(TOPICS[name], message))
    deployment.command("serve", "--drain")
    with closing(deployment.settings.open_log()) as log:
        summary, _ = next(tail.read_to_end(log, Topic.STEPS, [0]))
        (records / "summary.v1").write_bytes(summary.value)
    for part in ("events", "streams", "steps", "evidence", "incidents"):
        shutil.copytree(deployment.store / part, target / "store" / part)
    rows = ",\n".join(json.dumps(row, ensure_ascii=False) for row in deployment.query(ROWS))
    (target / "rows.json").write_text(f"[\n{rows}\n]\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, closing(Deployment(Path(folder))) as deployment:
        make(Path(sys.argv[1]), deployment)
