"""`export` as CSV and Parquet, and when memory or the disk runs out."""

import csv
import io
import sys
from contextlib import closing

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import ticktrace_query
from tests.query.test_views_agree import store
from tests.support.deployment import Deployment
from tests.support.timelines import Timeline, span
from ticktrace_query import _step_table
from ticktrace_store.table import SCHEMA
from ticktrace_store.traces.tables import TABLE_WRITERS

NOT_PLAIN = ["=1+1", "+1", "-A1", "@SUM(A1)", "\t=1", "\r=1", "\n=1", " =1", "\uff1d1", "'quoted"]
NOT_PLAIN += ["007", "1e5", ".5", "(3)", "$4", "€4", "50%", "1/2", "2026-01-02", "12:30", "#N/A"]
NOT_PLAIN += ["MARCH1", "Sept 2", "dec-1", "TRUE", "false"]
PLAIN = [
    "forward",
    "décodeur 前向 😀",
    'a,"b"\nc',
    "a=b",
    "decode1",
    "march",
    "true name",
    "{}",
    "",
]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    timeline = Timeline().train(300)
    timeline.events[0] += [span(name, 1, 2, tid=2) for name in NOT_PLAIN + PLAIN]
    with closing(Deployment(tmp_path_factory.mktemp("tables"))) as deployment:
        store(deployment, timeline, 100)
        yield deployment


@pytest.fixture(scope="module")
def job(stored):
    return ticktrace_query.Traces(stored.settings).job("job")


def export(stored, *arguments, code=0):
    return stored.command("export", "--job=job", *arguments, code=code)


def export_after(stored, set_up, *arguments, code):
    """Runs the command in a process that has first run some Python."""
    source = f"{set_up}\nfrom ticktrace_cli.main import main\nmain()"
    return stored.run([sys.executable, "-c", source, "export", "--job=job", *arguments], code)


def csv_rows(data):
    assert data.startswith(b"\xef\xbb\xbf")
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))


def test_names_that_a_spreadsheet_would_change_get_an_apostrophe_only_in_csv(stored):
    for name in ("names.csv", "names.parquet"):
        assert "perfetto" not in export(stored, "--thread=2", "--no-align", "-o", name).stdout
    rows = csv_rows((stored.folder / "names.csv").read_bytes())
    assert list(rows[0]) == SCHEMA.names
    assert [row["name"] for row in rows] == [f"'{name}" for name in NOT_PLAIN] + PLAIN
    assert (rows[0]["stream"], rows[0]["start_ns"]) == ("'0000000000000001", "1000000")
    assert pq.read_table(stored.folder / "names.parquet")["name"].to_pylist() == NOT_PLAIN + PLAIN


@pytest.mark.parametrize("text_type", [pa.string(), pa.large_string()])
def test_plain_columns_of_text_are_guarded_too_and_numbers_are_not(text_type):
    table = pa.table({"host": pa.array(["10.0.0.1", "h", None], text_type), "n": [-1, 2, 3]})
    TABLE_WRITERS[".csv"](table.schema, [table], file := io.BytesIO())
    rows = [tuple(row.values()) for row in csv_rows(file.getvalue())]
    assert rows == [("'10.0.0.1", "-1"), ("h", "2"), ("", "3")]


def test_steps_are_the_apis_table(stored, job):
    expected = job.steps(ranks="1-2", steps="10-19").to_pylist()
    for name, read in (("s.csv", pyarrow.csv.read_csv), ("s.parquet", pq.read_table)):
        done = export(stored, "--table=steps", "--ranks=1-2", "--steps=10-19", "-o", name)
        assert done.stdout.endswith("; rows: 20\n")
        assert read(stored.folder / name).to_pylist() == expected


def test_steps_are_written_as_they_are_read_and_may_be_chosen_by_time(job, tmp_path, monkeypatch):
    whole = job.steps()
    monkeypatch.setattr(_step_table, "ROWS_AT_ONCE", 50)
    path = tmp_path / "s.parquet"
    assert job.save_steps(path) == (1200, [])
    assert pq.read_metadata(path).num_row_groups > 5
    assert pq.read_table(path).to_pylist() == whole.to_pylist()
    job.save_steps(path, since=1050 * 10**6, until=1250 * 10**6)
    assert pq.read_table(path).to_pylist() == whole[40:52].to_pylist()


@pytest.mark.parametrize(("table", "column"), [("events", "kind"), ("steps", "wait_ns")])
def test_an_empty_selection_gives_the_columns_and_a_warning(stored, table, column):
    for name, read in (("e.csv", pyarrow.csv.read_csv), ("e.parquet", pq.read_table)):
        assert "is empty" in export(stored, f"--table={table}", "--steps=999", "-o", name).stderr
        assert read(stored.folder / name)[column].to_pylist() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o no.json", "no.json: steps need a name that ends in .csv or .parquet"),
        ("-o no.csv --name step", "--table steps takes none of"),
        ("--per-rank no", "--table steps takes none of"),
    ],
)
def test_steps_with_what_only_events_take_are_refused(stored, arguments, message):
    assert message in export(stored, "--table=steps", *arguments.split(), code=2).stderr
    assert not list(stored.folder.glob("no*"))


def test_a_trace_that_is_too_large_for_perfetto_is_announced_before_it_is_written(stored):
    set_up = "from ticktrace_reports import viewer_memory; viewer_memory.MAX_BYTES = 10**5"
    lines = export_after(stored, set_up, "-o", "/dev/null/t.json", code=1).stderr.splitlines()
    assert ["too large for Perfetto" in line for line in lines] == [True, False]
    assert export_after(stored, set_up, "-o", "large.parquet", code=0).stderr == ""
    assert export(stored, "-o", "small.pftrace").stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    ["t.json", "t.pftrace.gz", "t.db", "t.csv", "t.parquet", "t.csv --table=steps"],
)
def test_a_full_disk_is_named_and_leaves_the_older_file(stored, tmp_path, arguments):
    name, *flags = arguments.split()
    (path := tmp_path / name).write_text("older")
    set_up = (
        "import resource; from ticktrace_query import JobTrace, Job\n"
        "def limited(save):\n"
        "    def run(*given, **named):\n"
        "        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)); save(*given, **named)\n"
        "    return run\n"
        "JobTrace.save = limited(JobTrace.save); Job.save_steps = limited(Job.save_steps)"
    )
    (error,) = export_after(stored, set_up, "-o", path, *flags, code=1).stderr.splitlines()
    reason = "disk I/O error" if name == "t.db" else "File too large"
    assert error == f"ticktrace: cannot write {path}: {reason}"
    assert [each.read_text() for each in tmp_path.iterdir()] == ["older"]


@pytest.mark.parametrize("failing", ["pieces.of_events", "pq.ParquetFile.read_row_group"])
def test_a_lack_of_memory_is_named_and_leaves_no_file(stored, tmp_path, failing):
    set_up = (
        "import numpy, pyarrow.parquet as pq; from ticktrace_store.traces import pieces\n"
        "from ticktrace_query import Job; trace = Job.trace\n"
        "def starved(*given, **named):\n"
        f"    {failing} = lambda *_, **__: numpy.ones(1 << 58)\n"
        "    return trace(*given, **named)\n"
        "Job.trace = starved"
    )
    (error,) = export_after(stored, set_up, "-o", tmp_path / "t.json", code=1).stderr.splitlines()
    assert "t.json: out of memory" in error
    assert list(tmp_path.iterdir()) == []
