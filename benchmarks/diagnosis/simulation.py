"""A large synchronous job, as rows of the store's table and the heartbeats that go with them.

Every job is noisy: each phase, each rank and each step vary, now and then a rank has a hiccup or
collects garbage, rank 0 saves checkpoints, the first step is slow, and no two clocks agree.
"""

import json

import numpy as np
import pyarrow as pa

from ticktrace_analysis.diagnosis import diagnose
from ticktrace_analysis.model.attempts import Attempt
from ticktrace_analysis.model.history import History
from ticktrace_analysis.model.job import JobModel
from ticktrace_schemas.rows import EventFlag
from ticktrace_schemas.status import OpenSpan, StreamStatus

HOST_RANKS, EPOCH_NS = 8, 1_800_000_000 * 10**9
_ORDER = ("data", "forward", "gc", "backward", "optimizer", "checkpoint")


class Simulation:
    """Times are in usual steps, by step and rank, until they become rows."""

    def __init__(self, plan, offset_seconds=10, drift_ppm=50):
        self.plan, self._chance = plan, np.random.default_rng([plan.seed, *plan.fault.encode()])
        chance, self._shape = self._chance, (plan.steps, plan.ranks)
        self._unit_ns = 10 ** chance.uniform(8.3, 9.3)
        self._ranks, self._parts = np.arange(plan.ranks), []
        self._hosts = self._ranks // HOST_RANKS
        self._offsets = chance.uniform(-1, 1, plan.ranks)[self._hosts] * offset_seconds * 1e9
        self._rates = 1 + chance.uniform(-1, 1, plan.ranks)[self._hosts] * drift_ppm / 1e6
        self._stops = plan.fault in ("hang", "death")
        self._run(self._phases())
        self.rows = self._table()

    def findings(self):
        history, streams = History(self.plan.steps), self.streams()
        history.add(self.rows, {stream.stream for stream in streams})
        history.settle(float("inf"))
        lost = {stream.stream: (stream.dropped, 0) for stream in streams}
        return [vars(f) for f in diagnose(JobModel(Attempt("1", streams), history, {}, lost))]

    def on_clock(self, time, rank):
        ns = np.asarray(time) * self._unit_ns * self._rates[rank] + self._offsets[rank]
        return EPOCH_NS + ns.astype(np.int64)

    def _phases(self):
        plan, chance, shape = self.plan, self._chance, self._shape
        shares = {"data": chance.uniform(0.002, 0.04), "optimizer": chance.uniform(0.03, 0.12)}
        compute = 0.9 - sum(shares.values())
        shares |= {"forward": compute / 3, "backward": compute * 2 / 3}
        common = chance.lognormal(0, chance.uniform(0.005, 0.03), (plan.steps, 1))
        common = common * chance.lognormal(0, chance.uniform(0.002, 0.012), plan.ranks)
        jitter = chance.uniform(0.005, 0.03)
        ns = {n: share * common * chance.lognormal(0, jitter, shape) for n, share in shares.items()}
        ns["data"] *= chance.lognormal(0, 0.15, shape)
        ns["forward"] += self._now_and_then(0.1) * chance.uniform(0.05, 0.4, shape)
        ns["forward"][0] += chance.uniform(2, 4, plan.ranks)
        ns["gc"], ns["checkpoint"] = self._now_and_then(0.3) * 0.02, np.zeros(shape)
        ns["checkpoint"][24::25, 0] = chance.uniform(2, 20)
        self._plant(ns, compute)
        return ns

    def _now_and_then(self, times_a_step):
        return self._chance.random(self._shape) < times_a_step / self.plan.ranks

    def _plant(self, ns, compute):
        plan, chance, extra = self.plan, self._chance, self.plan.extra * 1.08
        since, count = slice(plan.onset, None), plan.steps - plan.onset
        someone = np.arange(plan.onset, plan.steps), chance.integers(plan.ranks, size=count)
        match plan.fault:
            case "straggler":
                ns[plan.phase][since, plan.rank] += extra
            case "rotating straggler":
                ns[plan.phase][someone] += extra
            case "stage imbalance":  # Even stages would each have their share of the extra.
                extra = plan.cost / (1 - 1 / plan.stages - plan.cost) * 1.08
                for phase in ("forward", "backward"):
                    ns[phase][:, plan.culprits(HOST_RANKS)] *= 1 + min(extra, 3) / compute
            case "sequence imbalance":
                lengths = chance.lognormal(0, 0.4, self._shape)
                lengths -= lengths.mean()
                lengths = (1 + lengths * extra / compute / lengths.max(axis=1).mean()).clip(0.05)
                ns["forward"] *= lengths
                ns["backward"] *= lengths
            case "garbage collection":
                every = chance.integers(1, 6)
                ns["gc"][someone[0][::every], someone[1][::every]] += extra * every
            case "slowdown":
                ns[plan.phase.replace("data", "forward")][since] += extra
            case "input starvation":
                ns["data"][since] += extra * chance.lognormal(0, 0.05, self._shape)[since]

    def _run(self, ns):
        plan, chance, ranks = self.plan, self._chance, self._ranks
        width, has_buckets = plan.ranks // plan.stages, plan.stages == 1 and chance.random() < 0.5
        members = [ranks[at : at + width].tolist() for at in range(0, plan.ranks, width)]
        groups = [
            json.dumps(m, separators=(",", ":")) if plan.stages > 1 else "null" for m in members
        ]
        now, buckets = chance.uniform(0, 0.01, plan.ranks), 4 if has_buckets else 1

        def arguments(seq):
            texts = [f'{{"group":"dp","seq":{seq},"bytes":{1 << 25},"ranks":{g}}}' for g in groups]
            return texts, ranks // width

        for step in range(plan.onset if self._stops else plan.steps):
            start, edges = now, {}
            for phase in _ORDER[:4]:
                edges[phase] = now, (now := now + ns[phase][step])
            if plan.stages > 1:  # A replica's stages go at the pace of the slowest.
                done = np.tile(now.reshape(plan.stages, width).max(axis=0), plan.stages) + 0.01
                self._add("recv", "communication", step, now, done)
                now = done
            first, free, seq = edges["backward"][0], 0, step * buckets
            for bucket in range(buckets):
                ready = first + (now - first) * (bucket + 1) / buckets
                free = np.maximum(ready.reshape(-1, width).max(axis=1).repeat(width), free)
                free = free + 0.08 / buckets * chance.lognormal(0, 0.1)
                end = free + chance.exponential(0.0005, plan.ranks)
                flags = EventFlag.RANGE * has_buckets
                self._add(
                    "all_reduce", "collective", step, ready, end, arguments(seq + bucket), flags
                )
            edges["backward"], now = (first, end) if has_buckets else edges["backward"], end
            for phase in _ORDER[4:]:
                edges[phase] = now, (now := now + ns[phase][step])
            for phase, (begin, finish) in edges.items():
                self._add(phase, "model", step, begin, finish)
            self._add("step", "step", step, start, now)
            self._add_values(step, now)
        self._end, self._next = now, arguments((step + 1) * buckets)
        self._add_devices_and_hosts()

    def _add_values(self, step, now):
        plan = self.plan
        if plan.fault not in ("non-finite value", "divergence") and (plan.seed % 4 or step % 10):
            return
        if abs(step - plan.onset) > 3 and step % 10:
            return
        fine, other, bad = (
            f'{{"max":{v},"min":0.0,"mean":{v},"norm":{v},"shape":[4],"replicated":true}}'
            for v in (1.0, 1.001, '"NaN"')
        )
        is_hit = (self._ranks == plan.rank) & (step >= plan.onset)
        for place, name in enumerate(("loss", "weights")):  # The all-reduce spreads a NaN.
            is_bad = is_hit | (step + place > plan.onset)
            is_bad &= plan.fault == "non-finite value"
            texts = np.where(is_bad, 2, is_hit & (plan.fault == "divergence"))
            texts = [fine, other, bad], texts
            at = now - 0.002 + place / 1000
            self._add(
                name, "probe", step, at, at, texts, kind="probe", value=np.where(is_bad, np.nan, 1)
            )

    def _add_devices_and_hosts(self):
        """A kernel in each first step says that the job computes on devices."""
        self._add("gemm", "kernel", 0, np.full(len(self._end), 0.5), np.full(len(self._end), 0.6))
        is_hot = self._hosts == self.plan.rank // HOST_RANKS
        is_hot &= self.plan.fault == "CPU saturation"
        usual = np.where(is_hot, self._chance.uniform(85, 100), self._chance.uniform(20, 70))
        for time in np.linspace(0, self._end.min(), 30):
            load = (usual + self._chance.normal(0, 6, len(usual))).clip(0, 100)
            at = np.full(len(usual), time)
            self._add("cpu_busy_percent", "host", -1, at, at, kind="counter", value=load)

    def _add(self, name, category, step, start, end, args=None, flags=0, kind="span", value=0.0):
        chosen = self._ranks % HOST_RANKS == 0 if category == "host" else end > start
        ranks = self._ranks[chosen | (kind == "probe")]
        start, end = (self.on_clock(time[ranks], ranks) for time in (start, end))
        texts, codes = args or (["{}"], np.zeros(self.plan.ranks, int))
        numbers = {"rank": ranks, "start_ns": start, "duration_ns": end - start}
        numbers |= {
            "step": step,
            "flags": flags,
            "value": np.broadcast_to(value, chosen.shape)[ranks],
        }
        numbers = {key: np.broadcast_to(v, len(ranks)) for key, v in numbers.items()}
        self._parts.append(
            (numbers, {"name": name, "category": category, "kind": kind}, texts, codes[ranks])
        )

    def _table(self):
        numbers, labels, texts, codes = zip(*self._parts, strict=True)
        columns = {key: np.concatenate([part[key] for part in numbers]) for key in numbers[0]}
        sizes, ranks = [len(part) for part in codes], columns["rank"]

        def coded(values, places):
            return pa.array(values).dictionary_encode().take(places)

        for key in labels[0]:
            columns[key] = coded(
                [part[key] for part in labels], np.arange(len(sizes)).repeat(sizes)
            )
        firsts = np.cumsum([0, *map(len, texts)])[:-1].repeat(sizes)
        columns["args"] = coded([t for part in texts for t in part], firsts + np.concatenate(codes))
        columns["stream"] = coded([f"{rank:016x}" for rank in self._ranks], ranks)
        columns["host"] = coded([f"host-{host}" for host in self._hosts], ranks)
        index = np.ones(len(ranks), int)
        index[np.unique(ranks, return_index=True)[1]] = 0
        columns["step"] = pa.array(columns["step"], mask=columns["step"] < 0)
        return pa.table(columns | {"index": index, "pid": ranks * 0 + 1, "tid": ranks * 0 + 1})

    def streams(self):
        return [self._stream(rank) for rank in range(self.plan.ranks)]

    def _stream(self, rank):
        plan, end, state, spans = self.plan, self._end[rank], "finished", []
        is_culprit, seen = rank == plan.rank, self._end.max()
        if self._stops:
            texts, codes = self._next
            width = plan.ranks // plan.stages
            opened = [("step", "step", "{}"), ("all_reduce", "collective", texts[codes[rank]])]
            if is_culprit:
                opened[1] = plan.phase, "model", "{}"
            elif rank % width == plan.rank % width:
                opened[1] = "recv", "communication", "{}"
            starts = (int(self.on_clock(end + 0.5 * n, rank)) for n in range(2))
            spans = [OpenSpan(*what, next(starts), plan.onset, 1, "", 0) for what in opened]
            state = "dead" if is_culprit and plan.fault == "death" else "running"
            seen += 1 + (0 if state == "dead" else 5 + 12e9 / self._unit_ns)
        return StreamStatus(
            *(f"{rank:016x}", "job", "1", rank, plan.ranks, f"host-{self._hosts[rank]}", "", 1),
            *("trainer", state, False, int(self.on_clock(0, rank)), int(self.on_clock(seen, rank))),
            *(1, 1000 * (is_culprit and plan.fault == "lost events"), 0, plan.onset),
            open_spans=spans if state == "running" else [],
        )
