"""What each release stored opens whole in this one, and what a later one adds is skipped."""

import gzip
import io
import json
import shutil
import sqlite3
import struct
from contextlib import closing
from pathlib import Path

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.batches import plain
from tests.transport.test_worker import publish
from ticktrace._shared import layout
from ticktrace_query import Traces
from ticktrace_schemas import codec
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.incident import Incident
from ticktrace_schemas.messages import CaptureRequest, DeadLetter, Flush, Flushed, Sweep, Tick
from ticktrace_schemas.topics import Topic
from ticktrace_shipper import spool
from ticktrace_store import layout as store_layout
from ticktrace_transport import embedded

ROWS = "SELECT * FROM events ORDER BY rank, kind = 'flow', index"
RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/rows.json"))
TOPICS = {name: topic for topic in Topic for name in codec.SCHEMA_FILES[topic].values()}
OLD_TOPICS = {name: topic for topic, name in codec.OLD_SCHEMA_FILES.items()}
SMALL = {
    "flush.v1": Flush("id", "golden", 1, 2),
    "sweep.v1": Sweep(0, 7, 1, 2),
    "tick.v1": Tick(),
    "flushed.v1": Flushed("id", "golden", 3),
    "capture.v1": CaptureRequest("id", "golden", ["00ff"], 1000, '{"steps": "3-5"}'),
    "dead-letter.v1": DeadLetter("raw", 1, 2, "convert", "why", b"\xff"),
}
INCIDENT = Incident(
    *("00ff", "golden", "1", "00aa", "straggler", "unknown", "warning", "é😀", "Wait."),
    *([1], ["host"], "", "data", 3, 9, 10**18, None, ["It is late."], '{"late_ms": 1.5}'),
    *(0.5, 2, 0.25, 7),
)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def unpack(source, target):
    target.mkdir(parents=True)
    for path in source.iterdir():
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        (target / path.name.removesuffix(".gz")).write_bytes(content)


def assert_whole(deployment, release, but=()):
    deployment.command("serve", "--drain")
    expected = json.loads((release / "rows.json").read_text())
    columns = [name for name in expected[0] if name not in but]
    found, expected = (
        [[row[c] for c in columns] for row in rows] for rows in (deployment.query(ROWS), expected)
    )
    assert found == expected
    assert sorted(deployment.export("golden").names()).count("killed") == 2
    assert [(job["state"], job["events"]) for job in deployment.jobs()] == [("dead", 34)]
    job = Traces(deployment.settings).job("golden")
    assert (job.steps()["step"].to_pylist(), job.warnings) == ([0, 0, 1, 1], [])
    assert job.incidents()["id"].to_pylist() == [finding.id for finding in job.findings()] != []


def test_the_newest_folder_has_the_present_version_of_every_format(tmp_path):
    newest = RELEASES[-1]
    assert {path.name for path in (newest / "records").iterdir()} == set(TOPICS)
    ring = gzip.decompress(next((newest / "rings").iterdir()).read_bytes())
    assert struct.unpack_from("<Q", ring, 8 * layout.VERSION) == (layout.VERSION_VALUE,)
    spooled = next((newest / "spool").iterdir()).read_bytes()
    assert struct.unpack_from("<I", spooled, 8) == (spool.FORMAT_VERSION,)
    unpack(newest / "log", tmp_path / "log")
    with closing(sqlite3.connect(tmp_path / "log" / "ticktrace.sqlite")) as log:
        assert log.execute("PRAGMA user_version").fetchone() == (embedded.FORMAT_VERSION,)
    footer = pq.read_metadata(next(newest.rglob("*.parquet"))).metadata[b"ticktrace"]
    assert json.loads(footer)["version"] == store_layout.FORMAT_VERSION


def with_extension(name, value):
    header, schema = codec.schema(name)
    fields = fastavro.schemaless_reader(io.BytesIO(value[len(header) :]), schema)
    fastavro.schemaless_writer(body := io.BytesIO(), schema, fields | {"extensions": {"x": b"y"}})
    return header + body.getvalue()


@pytest.mark.parametrize("later", [False, True], ids=["as stored", "with additions"])
class TestEachFormatOpensWhole:
    def test_records(self, local, release, later):
        values = {path.name: path.read_bytes() for path in (release / "records").iterdir()}
        if later:
            values = {name: with_extension(name, value) for name, value in values.items()}
        topics = TOPICS | OLD_TOPICS
        messages = {name: codec.decode(topics[name], value) for name, value in values.items()}
        assert {name: messages[name] for name in SMALL} == SMALL
        assert messages.get("incident.v1", INCIDENT) == INCIDENT
        if "summary.v1" in messages:
            assert messages["summary.v1"].steps.rows["step"].tolist() == [0, 1, 0, 1]
        (events,), (raw,) = (
            [name for name in values if name.startswith(kind)] for kind in ("events", "raw")
        )
        assert isinstance(halves := messages[events], Batch)
        assert [row["kind"] for row in plain(halves)] == ["flow_start", "flow_end"] * 4
        with closing(local.settings.open_log()) as log:
            publish(log, values[raw])
        assert_whole(local, release)

    def test_rings(self, local, release, later):
        """Their times depend on the rate of this machine's counter, as after any reboot."""
        unpack(release / "rings", local.rings)
        for path in local.rings.iterdir() if later else ():
            content = bytearray(path.read_bytes())
            content[8 * 6 : 8 * 8] = content[8 * 22 : 8 * 24] = b"\x07" * 16
            path.write_bytes(content)
        assert_whole(local, release, but=("start_ns", "duration_ns"))

    def test_the_embedded_log(self, local, release, later):
        unpack(release / "log", folder := local.settings.data_dir / "log")
        with closing(sqlite3.connect(folder / "ticktrace.sqlite")) as log:
            for table in ("partitions", "records", "commits") if later else ():
                log.execute(f"ALTER TABLE {table} ADD COLUMN later")
        assert_whole(local, release)

    def test_the_store_and_it_still_drops_repeats(self, local, release, later):
        shutil.copytree(release / "store", local.store)
        for path in local.store.rglob("*.json") if later else ():
            content = json.loads(path.read_text())
            streams = [stream | {"later": 1} for stream in content["streams"]]
            path.write_text(json.dumps(content | {"streams": streams, "later": 1}))
        for path in local.store.glob("ev*/*/*.parquet") if later else ():
            table, footer = pq.read_table(path), pq.read_metadata(path).metadata[b"ticktrace"]
            table = table.append_column("later", pa.repeat(1, len(table)))
            with pq.ParquetWriter(path, table.schema, store_schema=False) as writer:
                writer.write_table(table)
                writer.add_key_value_metadata({"ticktrace": footer[:-1] + b',"later":1}'})
        unpack(release / "spool", local.spool)
        assert_whole(local, release)


def test_the_spool_opens_whole(local, release):
    unpack(release / "spool", local.spool)
    assert_whole(local, release)
