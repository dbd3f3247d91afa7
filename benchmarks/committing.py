"""Stores simulated jobs with either version's own stages, a commit at a time and without a log."""

import os
import pickle
import subprocess
import time

from benchmarks import processes
from benchmarks.workers import RELEASE, TODAY
from ticktrace_processors.convert import Convert
from ticktrace_processors.summarize import Summarize
from ticktrace_schemas import codec
from ticktrace_schemas.stage import Delivery
from ticktrace_schemas.topics import Topic
from ticktrace_sinks.steps import StepSink
from ticktrace_sinks.traces import Rolling, TraceSink
from ticktrace_store.files import StoreFiles, ignore_damage
from ticktrace_store.layout import Table
from ticktrace_store.retention import Retention
from ticktrace_store.upkeep import Upkeep

_COMMITS_PER_UPKEEP = 16


def store_commits(version, folder, commits):
    """Each commit is the Unix time at which it is made, and its raw batches."""
    if version is RELEASE:
        _store_with_release(folder / "store", commits)
    else:
        _store_with_today(folder / "store", commits)


def _store_with_release(store, commits):
    command = [*processes.peer_command("release", "release_sink"), store]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as sink:
        for _, batches in commits:
            pickle.dump([value for each in batches for value in RELEASE.encode(each)], sink.stdin)
        pickle.dump([], sink.stdin)
    assert sink.returncode == 0


def _store_with_today(store, commits):
    """The files are dated as they would be, and merged as the sink's upkeep would by then."""
    files = StoreFiles(str(store))
    convert = Convert(1, 1, 1)
    summarize = Summarize(1)
    trace_sink = TraceSink(files, Rolling(None, 0))
    step_sink = StepSink(files, 0)
    upkeep = Upkeep(files, Retention(), ignore_damage)
    began_seconds = time.time()
    for number, (seconds, batches) in enumerate(commits):
        values = (value for batch in batches for value in TODAY.encode(batch))
        raw = [Delivery(0, number, 0, codec.decode(Topic.RAW, value)) for value in values]
        timeline = _delivered(convert.process(raw), number, seconds)
        trace_sink.process(timeline)
        trace_sink.close()
        step_sink.process(_delivered(summarize.process(timeline), number, seconds))
        step_sink.close()
        if number and number % _COMMITS_PER_UPKEEP == 0 and seconds < began_seconds:
            job = timeline[0].message.job
            for table in Table:
                _backdate(store / table / job, began_seconds, seconds)
            upkeep.tidy(job, seconds, lambda: None)
            for mark in store.glob("catalogue/changed/*"):
                mark.unlink()


def _delivered(outputs, offset, seconds):
    return [Delivery(0, offset, round(seconds * 1000), output.message) for output in outputs]


def _backdate(folder, written_since, seconds):
    for path in folder.glob("*"):
        if path.stat().st_mtime >= written_since:
            os.utime(path, (seconds, seconds))
