"""A store's chains, driven without a sink."""

import os
import time

import duckdb

from tests.support.batches import converted, event
from ticktrace_schemas.status import reports
from ticktrace_store import heartbeats
from ticktrace_store.chain import FileChain
from ticktrace_store.reader import JobReader, Query
from ticktrace_store.retention import Retention
from ticktrace_store.snapshot import Snapshot
from ticktrace_store.upkeep import Upkeep

DAY = 86_400


def events(first, last, **about):
    """Each event starts at its index."""
    return converted(*(event(start=n) for n in range(first, last)), first=first, **about)


def commit(files, first, last, job="job"):
    """Stores these events and their heartbeat, and returns how many were new."""
    batch = events(first, last, job=job)
    rows, _, seen = FileChain(files, job, 0).commit([batch], last)
    heartbeats.update(files, job, 0, reports(batch), seen)
    return rows


def stored(chain):
    """The indexes in a chain, in order."""
    snapshot = Snapshot(chain, chain.live_files())
    parts = (part for file in snapshot.files for part in snapshot.parts(file))
    return sorted(n for part in parts for n in snapshot.read(part, ["index"])["index"].to_pylist())


def globbed(folder):
    """The indexes of all jobs' events, as the documented query finds them."""
    with duckdb.connect() as database:
        rows = database.execute(
            "SELECT index FROM read_parquet(?)", [f"{folder}/events/*/*.parquet"]
        )
        return sorted(index for (index,) in rows.fetchall())


def read_all(reader):
    """The indexes that a reader gives, in its order, and how many events it finds missing."""
    streams = list(reader.streams.values())
    indexes = reader.read(Query(streams))["index"].to_pylist()
    return indexes, sum(map(reader.count_missing, streams))


def read_job(files, job="job"):
    return read_all(JobReader(files, job, []))


def age(folder, pattern="*", days=2):
    for path in folder.rglob(pattern):
        os.utime(path, (0, time.time() - days * DAY))


def tidy(files, job="job", keep=Retention(), merges_all=False, now=None, damaged=None):  # noqa: B008
    """One visit of the upkeep. Returns its counts."""
    upkeep = Upkeep(files, keep, [].append if damaged is None else damaged.append, merges_all)
    upkeep.tidy(job, now or time.time(), lambda: None)
    return upkeep.counts


def spans_of(files, job="job"):
    """The commits of each file that counts."""
    return [(file.first, file.last) for file in FileChain(files, job, 0).live_files()]
