"""A large synchronous job, as rows of the store's table and the heartbeats that go with them.

Every job is noisy: each phase, each rank and each step vary, now and then a rank has a hiccup or
collects garbage, rank 0 saves checkpoints, the first step is slow, and no two clocks agree.
"""

import json

import numpy as np

from tests.support.simulated.durations import draw_durations
from tests.support.simulated.plans import HOST_RANKS
from tests.support.simulated.table import (
    Arguments,
    EventGroup,
    history_of,
    host_name,
    stream_id,
    to_table,
)
from ticktrace_analysis.diagnosis import diagnose
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.model.job import JobModel
from ticktrace_schemas.rows import EventFlag
from ticktrace_schemas.status import OpenSpan, StreamStatus

_EPOCH_NS = 1_800_000_000 * 10**9
_PHASES_BEFORE_ALL_REDUCE = ("data", "forward", "gc", "backward")
_PHASES_AFTER_ALL_REDUCE = ("optimizer", "checkpoint")
_ALL_REDUCE_SHARE = 0.08  # of a usual step
_ALL_REDUCE_BYTES = 1 << 25
_PROBE_INTERVAL_STEPS = 10
_HOST_SAMPLES = 30
_HANG_NS = 12e9
# The arguments of a probe: as it should be, on a replica that has diverged, and with a NaN.
_PROBE_TEXTS = [
    f'{{"max":{value},"min":0.0,"mean":{value},"norm":{value},"shape":[4],"replicated":true}}'
    for value in (1.0, 1.001, '"NaN"')
]
_CORRECT, _DIVERGED, _NON_FINITE = range(3)


class Simulation:
    """The job of a plan. `rows` is the table of its events.

    A time is in usual steps since the job's start, on a true clock, and mostly an array by rank.
    The hosts' clocks are wrong by up to `offset_seconds` and `drift_ppm`.
    """

    def __init__(self, plan, offset_seconds=10, drift_ppm=50):
        self._plan = plan
        self._rng = rng = np.random.default_rng([plan.seed, *plan.fault.encode()])
        self._ranks = np.arange(plan.ranks)
        self._hosts = self._ranks // HOST_RANKS
        self._stage_width = plan.ranks // plan.stages
        self._group_texts = [self._group_text(stage) for stage in range(plan.stages)]
        self._stops_at_onset = plan.fault in ("hang", "death")
        self._step_count = plan.onset if self._stops_at_onset else plan.steps

        self._usual_step_ns = 10 ** rng.uniform(8.3, 9.3)
        self._clock_offsets_ns = rng.uniform(-1, 1, plan.ranks)[self._hosts] * offset_seconds * 1e9
        self._clock_rates = 1 + rng.uniform(-1, 1, plan.ranks)[self._hosts] * drift_ppm / 1e6
        self._durations = draw_durations(plan, rng)
        # With buckets, the all-reduces overlap the backward pass, as they do under DDP.
        self._has_buckets = plan.stages == 1 and rng.random() < 0.5
        self._all_reduces_per_step = 4 if self._has_buckets else 1

        self._event_groups = []
        now = rng.uniform(0, 0.01, plan.ranks)
        for step in range(self._step_count):
            now = self._add_step(step, start=now)
            self._add_probes(step, step_end=now)
        self._end = now
        self._add_kernels()
        self._add_host_samples()
        self.rows = to_table(self._event_groups, plan.ranks)

    def findings(self):
        """Diagnoses the job, and returns each finding as a dictionary."""
        streams = self.streams()
        history = history_of([self.rows], streams)
        lost_events = {stream.stream: (stream.dropped, 0) for stream in streams}
        job = JobModel(Attempt("1", streams), history, {}, lost_events)
        return [vars(finding) for finding in diagnose(job)]

    def streams(self):
        """Returns the last heartbeat of each rank."""
        return [self._last_heartbeat(rank) for rank in range(self._plan.ranks)]

    def _to_clock_ns(self, time, rank):
        """Converts a time to what a rank's clock shows then. Both may be arrays."""
        elapsed_ns = np.asarray(time) * self._usual_step_ns * self._clock_rates[rank]
        return _EPOCH_NS + (elapsed_ns + self._clock_offsets_ns[rank]).astype(np.int64)

    def _add_step(self, step, start):
        """Adds the spans of one step, and returns its end."""
        starts = {}
        ends = {}
        now = start
        for phase in _PHASES_BEFORE_ALL_REDUCE:
            starts[phase] = now
            now = ends[phase] = now + self._durations[phase][step]
        if self._plan.stages > 1:
            now = self._add_wait_for_stages(step, start=now)
        now = self._add_all_reduces(step, backward_start=starts["backward"], backward_end=now)
        if self._has_buckets:
            ends["backward"] = now
        for phase in _PHASES_AFTER_ALL_REDUCE:
            starts[phase] = now
            now = ends[phase] = now + self._durations[phase][step]

        for phase in starts:
            self._add(phase, "model", step, starts[phase], ends[phase])
        self._add("step", "step", step, start, now)
        return now

    def _add_wait_for_stages(self, step, start):
        """Makes the stages of each replica wait for its slowest, and returns when that ends."""
        stages = self._plan.stages
        slowest_of_replica = start.reshape(stages, self._stage_width).max(axis=0)
        end = np.tile(slowest_of_replica, stages) + 0.01
        self._add("recv", "communication", step, start, end)
        return end

    def _add_all_reduces(self, step, backward_start, backward_end):
        """Adds a step's all-reduces within each stage, and returns when the last one ends."""
        count = self._all_reduces_per_step
        flags = EventFlag.RANGE if self._has_buckets else 0
        network_free = 0
        for bucket in range(count):
            start = backward_start + (backward_end - backward_start) * (bucket + 1) / count
            last_arrival = start.reshape(-1, self._stage_width).max(axis=1)
            transfer_start = np.maximum(last_arrival.repeat(self._stage_width), network_free)
            network_free = transfer_start + _ALL_REDUCE_SHARE / count * self._rng.lognormal(0, 0.1)
            end = network_free + self._rng.exponential(0.0005, self._plan.ranks)
            arguments = self._all_reduce_arguments(sequence=step * count + bucket)
            self._add("all_reduce", "collective", step, start, end, arguments, flags=flags)
        return end

    def _group_text(self, stage):
        """Returns a stage's ranks as JSON. Null stands for the whole job."""
        if self._plan.stages == 1:
            return "null"
        ranks = range(stage * self._stage_width, (stage + 1) * self._stage_width)
        return json.dumps(list(ranks), separators=(",", ":"))

    def _all_reduce_arguments(self, sequence):
        texts = [
            f'{{"group":"dp","seq":{sequence},"bytes":{_ALL_REDUCE_BYTES},"ranks":{ranks}}}'
            for ranks in self._group_texts
        ]
        return Arguments(texts, codes=self._ranks // self._stage_width)

    def _is_probed(self, step):
        """A fault in the values is probed around its onset. A quarter of all jobs probe anyway."""
        plan = self._plan
        is_regular_step = step % _PROBE_INTERVAL_STEPS == 0
        if plan.fault in ("non-finite value", "divergence"):
            return is_regular_step or abs(step - plan.onset) <= 3
        return is_regular_step and plan.seed % 4 == 0

    def _add_probes(self, step, step_end):
        if not self._is_probed(step):
            return
        plan = self._plan
        is_culprit = (self._ranks == plan.rank) & (step >= plan.onset)
        for position, name in enumerate(("loss", "weights")):
            codes = np.full(plan.ranks, _CORRECT)
            if plan.fault == "non-finite value":
                has_spread = step + position > plan.onset  # The all-reduce spreads a NaN.
                codes[is_culprit | has_spread] = _NON_FINITE
            elif plan.fault == "divergence":
                codes[is_culprit] = _DIVERGED
            arguments = Arguments(_PROBE_TEXTS, codes)
            value = np.where(codes == _NON_FINITE, np.nan, 1)
            time = step_end - 0.002 + position / 1000
            self._add(name, "probe", step, time, time, arguments, kind="probe", value=value)

    def _add_kernels(self):
        """Adds a kernel to each rank's first step, which says that the job computes on devices."""
        start = np.full(self._plan.ranks, 0.5)
        end = np.full(self._plan.ranks, 0.6)
        self._add("gemm", "kernel", 0, start, end)

    def _add_host_samples(self):
        plan = self._plan
        is_saturated = (self._hosts == plan.rank // HOST_RANKS) & (plan.fault == "CPU saturation")
        saturated_percent = self._rng.uniform(85, 100)
        healthy_percent = self._rng.uniform(20, 70)
        mean_percent = np.where(is_saturated, saturated_percent, healthy_percent)
        for time in np.linspace(0, self._end.min(), _HOST_SAMPLES):
            percent = (mean_percent + self._rng.normal(0, 6, plan.ranks)).clip(0, 100)
            times = np.full(plan.ranks, time)
            self._add("cpu_busy_percent", "host", -1, times, times, kind="counter", value=percent)

    def _add(
        self, name, category, step, start, end, arguments=None, *, flags=0, kind="span", value=0.0
    ):
        """Adds an event to each rank that has it. A `step` of -1 is none."""
        if kind == "probe":
            ranks = self._ranks
        elif category == "host":
            ranks = self._ranks[::HOST_RANKS]
        else:
            ranks = self._ranks[end > start]
        start_ns = self._to_clock_ns(start[ranks], ranks)
        numbers = {
            "rank": ranks,
            "start_ns": start_ns,
            "duration_ns": self._to_clock_ns(end[ranks], ranks) - start_ns,
            "step": np.broadcast_to(step, len(ranks)),
            "flags": np.broadcast_to(flags, len(ranks)),
            "value": np.broadcast_to(value, self._plan.ranks)[ranks],
        }
        labels = {"name": name, "category": category, "kind": kind}
        texts, codes = arguments or Arguments(["{}"], np.zeros(self._plan.ranks, int))
        self._event_groups.append(EventGroup(numbers, labels, Arguments(texts, codes[ranks])))

    def _last_heartbeat(self, rank):
        plan = self._plan
        is_culprit = rank == plan.rank
        last_seen = self._end.max()
        open_spans = []
        if not self._stops_at_onset:
            state = "finished"
        elif is_culprit and plan.fault == "death":
            state = "dead"
            last_seen += 1
        else:
            state = "running"
            last_seen += 6 + _HANG_NS / self._usual_step_ns
            open_spans = self._open_spans(rank)
        return StreamStatus(
            stream=stream_id(rank),
            job="job",
            attempt="1",
            rank=rank,
            world_size=plan.ranks,
            host=host_name(rank),
            pod="",
            pid=1,
            role="trainer",
            state=state,
            imported=False,
            started_ns=int(self._to_clock_ns(0, rank)),
            seen_ns=int(self._to_clock_ns(last_seen, rank)),
            events=1,
            dropped=1000 if is_culprit and plan.fault == "lost events" else 0,
            hidden=0,
            step=plan.onset,
            open_spans=open_spans,
        )

    def _open_spans(self, rank):
        """Returns the step that a rank is stuck in, and the span inside it."""
        plan = self._plan

        def open_span(name, category, start, args="{}"):
            start_ns = int(self._to_clock_ns(start, rank))
            return OpenSpan(name, category, args, start_ns, plan.onset, tid=1, thread="", flags=0)

        step_start = self._end[rank]
        stuck_since = step_start + 0.5
        if rank == plan.rank:
            inner = open_span(plan.phase, "model", stuck_since)
        elif rank % self._stage_width == plan.rank % self._stage_width:  # the culprit's replica
            inner = open_span("recv", "communication", stuck_since)
        else:
            texts, codes = self._all_reduce_arguments(self._step_count * self._all_reduces_per_step)
            inner = open_span("all_reduce", "collective", stuck_since, texts[codes[rank]])
        return [open_span("step", "step", step_start), inner]
