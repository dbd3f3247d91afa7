"""Small jobs with exact times, in ms, and what the rules make of them."""

import json
import struct
from collections import defaultdict
from dataclasses import replace

import numpy as np

from tests.support.batches import converted, event
from tests.support.simulation.table import history_of
from ticktrace_analysis.diagnosis import diagnose
from ticktrace_analysis.incidents import to_incidents
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.model.job import JobModel
from ticktrace_query import Report
from ticktrace_query._diagnosing import Diagnosis
from ticktrace_query._overview import Overview
from ticktrace_schemas.rows import EventFlag, StreamRole, StreamState
from ticktrace_schemas.status import OpenSpan, reports
from ticktrace_store.table import to_table

MS = 10**6
USUAL = {"data": 1, "forward": 30, "backward": 60, "optimizer": 5}


def span(name, start, end, step=-1, **more):
    return event(name, round(start * MS), round(end * MS), step=step, **more)


def arguments(seq, group="world", ranks=None, **more):
    return json.dumps({"group": group, "seq": seq, **more, "ranks": ranks}, separators=(",", ":"))


def collective(start, end, step, seq, name="all_reduce", group="world", ranks=None, **more):
    args = arguments(seq, group, ranks)
    return span(name, start, end, step, category="collective", args=args, **more)


def started(start, end, step, seq, name="all_reduce", **more):
    """An asynchronous collective."""
    args = arguments(seq, **{"async": True})
    flags = EventFlag.RANGE
    return span(name, start, end, step, category="collective", args=args, flags=flags, **more)


def wait(start, end, step, seq, name="all_reduce", **more):
    return span(f"wait {name}", start, end, step, category="wait", args=arguments(seq), **more)


def counter(timeline, rank, name, value, ms, step=-1, **more):
    (bits,) = struct.unpack("<Q", struct.pack("<d", value))
    made = event(name, round(ms * MS), kind="counter", payload=bits, step=step, **more)
    timeline.events[rank].append(made)


def opened(name, start, step=-1, args="", category="", tid=None, flags=0):
    category = category or ("collective" if "seq" in args else "user")
    return OpenSpan(name, category, args, round(start * MS), step, tid, "", flags)


class Timeline:
    def __init__(self, ranks=4):
        self.ranks = ranks
        self.events = defaultdict(list)
        self.now = 0
        self.workers = []  # for each process that does not train: its events, and its open spans

    def train(self, steps, extra=lambda step, rank: {}, hidden=False):
        """Each step is 100 ms, with what `extra` adds to a rank's phases or between them."""
        for step in range(steps):
            start, ready = self.now, []
            for rank in range(self.ranks):
                now, more = start, extra(step, rank)
                for name in {**more, **USUAL}:
                    now += (took := USUAL.get(name, 0) + more.get(name, 0))
                    if name == "wait for worker":
                        self.events[rank].append(span(name, now - took, now, step, category="wait"))
                    elif name != "other":
                        self.events[rank].append(span(name, now - took, now, step))
                ready.append(now)
            self.now = max(ready) + 4
            for rank in range(self.ranks):
                if not hidden:
                    self.events[rank].append(collective(ready[rank], self.now, step, step))
                self.events[rank].append(span("step", start, self.now, step))
        return self

    def batch(self, rank, events=None, **about):
        """Each rank is on a host of its own."""
        who = {"stream": rank + 1, "rank": rank, "world_size": self.ranks, "host": f"h{rank}"}
        who |= {
            "role": StreamRole.TRAINER,
            "state": StreamState.FINISHED,
            "seen_ns": round(self.now * MS),
        }
        return converted(*(self.events[rank] if events is None else events), **who | about)

    def worker_batch(self, index, **about):
        """Each worker is on a host of its own too."""
        who = {"stream": 1000 + index, "role": StreamRole.WORKER, "host": f"w{index}"}
        return self.batch(0, self.workers[index][0], **about | who)

    def job(self, changes=None, silence=None, **about):
        """`changes` has, by rank, fields of its last heartbeat."""
        streams, tables = [], []
        for rank in range(self.ranks):
            batch = self.batch(rank, **about)
            (report,) = reports(batch)
            report = replace(report, **(changes or {}).get(rank, {}))
            spans = [replace(s, tid=s.tid or report.pid) for s in report.open_spans]
            streams.append(replace(report, open_spans=spans))
            tables.append(to_table(batch, np.arange(len(batch.events))))
        for index, (_, open_spans) in enumerate(self.workers):
            batch = self.worker_batch(index, **about)
            (report,) = reports(batch)
            like_trainer = {"state": streams[0].state, "seen_ns": streams[0].seen_ns}
            streams.append(replace(report, open_spans=open_spans, **like_trainer))
            tables.append(to_table(batch, np.arange(len(batch.events))))
        history = history_of(tables, streams)
        silence = {streams[rank].stream: seconds for rank, seconds in (silence or {}).items()}
        return JobModel(Attempt("1", streams), history, silence)

    def findings(self, *changes, **about):
        return diagnose(self.job(*changes, **about))


def brief(findings):
    return [(finding.kind, finding.ranks, finding.phase) for finding in findings]


def report_of(job):
    findings, overview = diagnose(job), Overview()
    overview.add(job)
    incidents = to_incidents(job.attempt, findings, now_ns=0)
    return Report(Diagnosis(job, overview, findings, incidents, []), flags=[], warnings=[])
