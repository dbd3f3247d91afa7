"""A trace that is written in pieces is the trace that is written at once."""

import io
import random
import sqlite3
import struct
from collections import Counter
from contextlib import closing, contextmanager

import numpy as np
import pyarrow.parquet as pq
import pytest

import ticktrace_query
from tests.query.test_views_agree import store
from tests.support.batches import event, raw
from tests.support.deployment import Deployment
from tests.support.timelines import MS, Timeline, arguments, collective
from tests.support.traces import assert_nested, parse_trace
from ticktrace_analysis.model import clock_sample
from ticktrace_schemas import codec
from ticktrace_schemas.rows import EventFlag, StreamRole, StreamState
from ticktrace_schemas.topics import Topic
from ticktrace_store import selection
from ticktrace_store.reader import JobReader
from ticktrace_store.traces import slots
from ticktrace_transport.log import LogEntry

RANKS = 3
STEPS = 40
OFFSETS_MS = [0, 5000, -3000]
ORIGIN = 1_800_000_000 * 10**9
SLICES = """
    select process.name as process, slice.name, ts, dur,
    extract_arg(slice.arg_set_id, '{}.step') as step
    from slice join thread_track on track_id = thread_track.id join thread using (utid)
    join process using (upid) order by 1, 2, 3, 4, 5"""
FLOWS = """
    select a.ts as from_ts, a.dur as from_dur, b.ts as to_ts, b.dur as to_dur from flow
    join slice a on slice_out = a.id join slice b on slice_in = b.id order by 1, 2, 3, 4"""
COUNTERS = "select ts, value, name from counter join track on track_id = track.id order by 1, 2"


def rank_events(rank):
    """Steps, overlapping tasks, ranges, and flows to the next rank, in the order of their ends."""
    pick = random.Random(rank).randrange
    events = [
        event("whole run", 0, STEPS * 100 * MS, tid=2),
        event("long range", 150 * MS, 3000 * MS, tid=2, flags=EventFlag.RANGE),
        event("crosses the run's end", 1000 * MS, STEPS * 101 * MS, tid=2),
    ]
    for step in range(STEPS):
        at = step * 100 * MS
        about = {"step": step, "category": "collective", "args": arguments(step)}
        (bits,) = struct.unpack("Q", struct.pack("d", step / 2))
        events += [
            event("step", at, at + 90 * MS, step=step),
            event("all_reduce", at + (70 + rank) * MS, at + 80 * MS, **about),
            event(f"only in step {step}", at + MS, kind="mark", step=step),
            event("loss", at + 2 * MS, kind="counter", payload=bits, step=step),
            event("send", at + 5 * MS, kind="flow_start", key=f"{rank}.{step}", step=step),
        ]
        # It is received outside any span, and every fifth as much as 20 steps later.
        end_step = min(step + 20 * (step % 5 == 0), STEPS - 1)
        key = f"{(rank - 1) % RANKS}.{step}"
        events.append(event("send", (end_step * 100 + 95) * MS, kind="flow_end", key=key))
        events[-1]["step"] = end_step
        for _ in range(4):
            start = at + pick(100) * MS
            flags = EventFlag.RANGE * (pick(3) == 0)
            events.append(event("task", start, start + pick(400) * MS, tid=2, flags=flags))
    events.sort(key=lambda each: each["payload"] if each["kind"] == 1 else each["start"])
    for number, end in enumerate(each for each in events if each["kind"] == 6):
        end["payload"] = number
    return events


def batches(rank):
    about = {"stream": rank + 1, "rank": rank, "host": f"h{rank}", "world_size": RANKS}
    about |= {"role": StreamRole.TRAINER, "origin_ns": ORIGIN + OFFSETS_MS[rank] * MS}
    about |= {"started_ns": ORIGIN, "seen_ns": about["origin_ns"] + 5000 * MS}
    events = rank_events(rank)
    for first in range(0, len(events), 30):
        yield raw(*events[first : first + 30], first=first, **about)
    hung = event("hung", 4500 * MS, kind="open")
    about |= {"dropped": rank, "state": StreamState.RUNNING, "events": len(events)}
    yield raw(hung, first=len(events), **about)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Each rank is in a partition of its own."""
    with closing(Deployment(tmp_path_factory.mktemp("long"))) as deployment:
        deployment.command("topics", "create", f"--partitions={RANKS}")
        with closing(deployment.settings.open_log()) as log:
            for rank in range(RANKS):
                values = (v for batch in batches(rank) for v in codec.encode(Topic.RAW, batch))
                log.append([LogEntry(Topic.RAW, rank, value) for value in values])
        deployment.command("serve", "--drain")
        yield deployment


@pytest.fixture(scope="module")
def job(stored):
    return ticktrace_query.Traces(stored.settings).job("job")


@contextmanager
def in_pieces(slot_rows, group_rows=50):
    row_groups = JobReader.row_groups

    def small_row_groups(reader, query):
        return [
            group._replace(read=lambda read=group.read, at=at: read().slice(at, group_rows))
            for group in row_groups(reader, query)
            for at in range(0, group.row_count, group_rows)
        ]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JobReader, "row_groups", small_row_groups)
        patch.setattr(selection, "PART_BYTES", 1)
        patch.setattr(selection, "MAX_HELD_BYTES", 0)
        patch.setattr(slots, "SLOT_BYTES", slot_rows * 200)
        yield


def chrome(trace):
    trace.write(file := io.BytesIO(), "json")
    return parse_trace(file.getvalue())


def content(trace):
    """Each event on its thread, whatever its lane; a flow's two points are joined."""
    processes = {e["pid"]: e["args"]["name"] for e in trace.phase("M", "process_name")}
    threads = {(e["pid"], e["tid"]): e["args"]["name"] for e in trace.phase("M", "thread_name")}

    def place(e):
        thread = threads[e["pid"], e["tid"]].partition(" (overlap")[0]
        return processes[e["pid"]], thread, e["name"], trace.ns(e)

    ends = {e["id"]: place(e) for e in trace.phase("f")}
    assert len(ends) == len(trace.phase("f")) == len(trace.phase("s"))
    events = (e for phase in "XiC" for e in trace.phase(phase))
    return Counter(
        [(e["ph"], *place(e), e.get("dur"), str(e["args"])) for e in events]
        + [(place(e), ends[e["id"]]) for e in trace.phase("s")]
    )


def test_the_job_has_all_that_is_hard_to_write_in_pieces(job):
    with in_pieces(20):
        long = job.trace()
    trace = chrome(long)
    assert len(long._cuts_ns) > 40
    assert long.counts["flow"] == len(trace.phase("s")) == RANKS * STEPS
    assert [e["args"]["dropped"] for e in trace.phase("i", "events lost")] == [1, 2]
    assert [e["args"] for e in trace.phase("X", "hung")] == [{"unfinished": True}] * RANKS
    offsets_ns = [e["args"]["offset_ns"] for e in trace.phase("i", "clock alignment")]
    assert sorted(offsets_ns) == sorted(offset * MS for offset in OFFSETS_MS)
    starts_ns = Counter(trace.ns(e) for e in trace.phase("X", "step"))
    assert starts_ns == {ORIGIN + step * 100 * MS: RANKS for step in range(STEPS)}


@pytest.mark.parametrize(
    ("chosen", "flows"),
    [
        ({}, 120),
        ({"align": False}, 120),
        ({"ranks": [0, 1]}, 40),
        ({"ranks": 2, "like_kineto": True}, 0),
        ({"steps": "10-30"}, 3 * 17),
        ({"since": ORIGIN + 1000 * MS, "until": ORIGIN + 8000 * MS}, 16),
        ({"threads": "thread-2"}, 0),
        ({"names": ["send", "task"], "threads": "1"}, 120),
    ],
)
def test_pieces_change_nothing_but_which_overlap_lane_a_span_is_on(job, chosen, flows):
    whole = job.trace(**chosen)
    with in_pieces(16):
        long = job.trace(**chosen)
        trace = chrome(long)
    assert_nested(trace)
    assert content(trace) == content(chrome(whole))
    assert (long.counts, long.warnings) == (whole.counts, whole.warnings)
    assert long.counts.get("flow", 0) == len(trace.phase("s")) == flows
    assert trace.get("distributedInfo") == chrome(whole).get("distributedInfo")


def test_what_nests_stays_on_its_own_thread_and_lanes_are_used_again(job):
    def lanes(trace):
        names = {(e["pid"], e["tid"]): e["args"]["name"] for e in trace.phase("M", "thread_name")}
        on_own = [e for e in trace.phase("X") if "overlap" not in names[e["pid"], e["tid"]]]
        return len(names), sorted((e["name"], e["ts"], e["dur"]) for e in on_own)

    whole_count, whole_on_own = lanes(chrome(job.trace()))
    with in_pieces(16):
        count, on_own = lanes(chrome(job.trace()))
    assert on_own == whole_on_own
    assert count <= whole_count + RANKS


@pytest.mark.slow
@pytest.mark.parametrize("format", ticktrace_query.JobTrace.FORMATS)
def test_perfetto_finds_the_same_slices_flows_and_values(job, perfetto, tmp_path, format):
    queries = SLICES.format("args" if "json" in format else "debug"), FLOWS, COUNTERS
    job.trace().save(whole := tmp_path / f"whole.{format}")
    with in_pieces(7):
        job.trace().save(long := tmp_path / f"long.{format}")
    slices, flows, counters = perfetto.query(long, *queries)
    assert [slices, flows, counters] == perfetto.query(whole, *queries)
    assert len(flows) == len(counters) == RANKS * STEPS
    assert [row["step"] for row in slices if row["name"] == "only in step 33"] == [33] * RANKS


def test_a_table_has_every_event_once_and_in_order(job, tmp_path):
    with in_pieces(20):
        trace = job.trace(align=False)
        for name in ("t.parquet", "t.db"):
            trace.save(tmp_path / name)
    rows = pq.read_table(tmp_path / "t.parquet")
    assert (np.diff(rows["start_ns"]) >= 0).all()
    assert Counter(map(str, rows.to_pylist())) == Counter(map(str, job.events().to_pylist()))
    with closing(sqlite3.connect(tmp_path / "t.db")) as database:
        counts = database.execute("SELECT kind, count(*) FROM events GROUP BY kind")
        assert dict(counts) == trace.counts
    assert sorted(path.name for path in tmp_path.iterdir()) == ["t.db", "t.parquet"]


def test_progress_rises_to_the_end(job, tmp_path):
    reading, writing = [], []
    with in_pieces(20):
        trace = job.trace(progress=lambda done, total: reading.append(done / total))
        trace.save(tmp_path / "t.json", lambda done, total: writing.append(done / total))
    for shares in (reading, writing):
        assert (len(shares) > 20, shares, shares[-1]) == (True, sorted(shares), 1)


def test_a_file_that_goes_between_counting_and_writing_is_left_out_with_a_warning(stored, job):
    with in_pieces(20):
        trace = job.trace()
        path = next(stored.store.glob("events/job/*.parquet"))
        gone = pq.read_metadata(path).num_rows
        path.rename(elsewhere := stored.folder / "elsewhere")
        try:
            written = chrome(trace)
        finally:
            elsewhere.rename(path)
    assert len(written.phase("X", "step")) == (RANKS - 1) * STEPS
    assert trace.warnings[-1].startswith(f"{gone:,} of its events are left out")


def test_a_clock_that_wanders_is_followed_however_many_collectives_there_are(local, monkeypatch):
    timeline = Timeline(2)
    for second in range(3600):
        wander_ms = 20 * np.sin(second / 300)
        for rank, start in enumerate([1000 * second, 1000 * second + 5000 + wander_ms]):
            timeline.events[rank].append(collective(start, start + 1, second, second))
    store(local, timeline, 600)
    monkeypatch.setattr(clock_sample, "MAX_CALLS", 400)
    with in_pieces(1000, 600):
        trace = ticktrace_query.Traces(local.settings).job("job").trace()
        written = chrome(trace)
    starts_ns = np.sort([written.ns(e) for e in written.phase("X")])
    worst_ns = np.abs(starts_ns[::2] - starts_ns[1::2]).max()
    assert worst_ns < 0.3 * MS
    assert worst_ns < trace.clock_errors_ns["h1"] < 3 * MS
