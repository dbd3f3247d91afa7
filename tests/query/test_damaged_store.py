"""A file that is gone or damaged costs its own events, which are counted, and nothing else."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from tests.support.deployment import Deployment

TRAIN = """
    for step in ticktrace.steps(range(10)):
        with ticktrace.span("forward"): pass
    """
EVENTS = 30


def train(deployment, job, attempt):
    script = deployment.script(TRAIN)
    return deployment.command("run", f"--job={job}", "--", *script, TICKTRACE_ATTEMPT=attempt)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:1000])


def make_a_folder(path):
    path.unlink()
    path.mkdir()


def make_a_dead_link(path):
    path.unlink()
    path.symlink_to("nowhere")


def raise_the_version(path):
    path.write_bytes(path.read_bytes().replace(b'"version":1', b'"version":3'))


def missing(deployment):
    return {(row["job"], row["attempt"]): row["missing"] for row in deployment.jobs("--all")}


@pytest.fixture(scope="module")
def three_attempts(tmp_path_factory):
    deployment = Deployment(tmp_path_factory.mktemp("store"))
    for attempt in "123":
        train(deployment, "a", attempt)
    return deployment.store


@pytest.fixture
def files(local, three_attempts):
    """Those of job a, one for each attempt."""
    shutil.copytree(three_attempts, local.store)
    return sorted(local.store.glob("events/a/*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("harm", "place"),
    [(harm, place) for harm in (cut_short, lambda path: path.unlink()) for place in range(3)]
    + [(harm, 2) for harm in (make_a_folder, make_a_dead_link, raise_the_version)],
)
def test_a_data_file_costs_its_own_events_and_later_ones_are_stored(local, files, harm, place):
    harm(files[place])
    expected = {("a", str(n + 1)): EVENTS * (n == place) for n in range(3)}
    assert missing(local) == expected
    for job in "ab":
        assert "0 dropped" in train(local, job, "4").stderr
    assert missing(local) == expected | {("a", "4"): 0, ("b", "4"): 0}
    for attempt in "1234":
        done = local.command("report", "--job=a", f"--attempt={attempt}", "--json")
        report = json.loads(done.stdout)
        lost = [finding["evidence"]["missing"] for finding in report["findings"]]
        # Its summaries outlive its events.
        assert (report["steps"], lost) == (10, [EVENTS] if int(attempt) == place + 1 else [])


def test_a_changed_byte_is_found_by_its_checksum_when_the_file_is_read(local, files):
    column = pq.read_metadata(files[1]).row_group(0).column(11)
    assert column.path_in_schema == "start_ns"
    data = bytearray(files[1].read_bytes())
    data[column.data_page_offset + column.total_compressed_size - 5] ^= 1
    files[1].write_bytes(data)
    told = local.command("export", "--job=a", "--attempt=2", "-o", "trace.json").stderr
    assert (f"{files[1]}: not a" in told, f"{EVENTS} events were lost" in told) == (True, True)


@pytest.mark.parametrize("content", [b"", b'{"version": 1, "streams": 7}', b"\xff", None])
def test_without_its_heartbeats_a_job_is_still_listed_and_read(local, files, content):
    (path,) = local.store.glob("streams/a/*")
    path.unlink() if content is None else path.write_bytes(content)
    for job in "ab":
        train(local, job, "4")
    rows = [
        (row["job"], row["attempt"], row["events"], row["missing"]) for row in local.jobs("--all")
    ]
    assert rows == [*(("a", attempt, EVENTS, 0) for attempt in "1234"), ("b", "4", EVENTS, 0)]
    assert (str(path) in local.command("jobs").stderr) == (content is not None)
    report = json.loads(local.command("report", "--job=a", "--attempt=2", "--json").stdout)
    assert report["steps"] == 10
    assert "heartbeats of 1 of its processes" in report["blind_spots"][0]["summary"]


def test_files_that_expired_before_expiry_left_a_mark_are_not_missing(local, files):
    for path in files:
        table, footer = pq.read_table(path), pq.read_metadata(path).metadata[b"ticktrace"]
        with pq.ParquetWriter(path, table.schema, store_schema=False) as writer:
            writer.write_table(table)
            writer.add_key_value_metadata({"ticktrace": footer})
    files[0].unlink()
    assert set(missing(local).values()) == {0}


def put_a_file_for_its_folder(path):
    shutil.rmtree(path.parent)
    path.parent.touch()


@pytest.mark.parametrize("harm", [raise_the_version, put_a_file_for_its_folder])
def test_a_job_that_cannot_be_written_waits_in_the_log_and_holds_up_no_other(local, files, harm):
    harm(next(local.store.glob("streams/a/*")))
    assert "job 'a' waits in the log" in train(local, "a", "4").stderr
    train(local, "b", "1")
    assert local.count("job = 'b'") == EVENTS
    assert "a job is left out" in local.command("jobs").stderr
    (local.store / "streams" / "a").rename(local.folder / "aside")
    local.command("serve", "--drain")
    assert missing(local) == {("b", "1"): 0} | {("a", attempt): 0 for attempt in "1234"}
    assert local.count() == 5 * EVENTS
