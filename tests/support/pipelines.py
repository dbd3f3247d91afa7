"""Pipeline-parallel jobs, scheduled one microbatch at a time. It is the oracle for the replay."""

from tests.support.timelines import Timeline, collective, span

_MESSAGE_MS = 0.2
_ALL_REDUCE_MS = 4
_OPTIMIZER_MS = 3


def one_forward_one_backward(stage, stages, microbatches):
    warm_up = min(stages - stage - 1, microbatches)
    order = [("forward", each) for each in range(warm_up)]
    for each in range(microbatches - warm_up):
        order += [("forward", warm_up + each), ("backward", each)]
    return order + [("backward", each) for each in range(microbatches - warm_up, microbatches)]


def gpipe(stage, stages, microbatches):
    return [(name, each) for name in ("forward", "backward") for each in range(microbatches)]


class Pipeline(Timeline):
    """Rank `stage * replicas + replica` is that replica's stage. Its messages name no peer."""

    def __init__(self, stages, replicas, microbatches, schedule=one_forward_one_backward):
        super().__init__(stages * replicas)
        self.stages = stages
        self.replicas = replicas
        self._orders = [schedule(stage, stages, microbatches) for stage in range(stages)]

    def run(self, steps, factor=lambda step, rank, microbatch: 1, hidden_stage=None):
        """A microbatch takes 10 and 20 ms, times `factor`. One stage may not trace its waits."""
        for step in range(steps):
            ready = {}
            for replica in range(self.replicas):
                ready |= self._run_replica(step, replica, factor, hidden_stage)
            ends = [self._reduce(step, stage, ready) for stage in range(self.stages)]
            end = max(ends) + _OPTIMIZER_MS
            for rank in range(self.ranks):
                reduced = ends[rank // self.replicas]
                if rank // self.replicas != hidden_stage:
                    self._receive(rank, step, reduced, max(ends))
                self.events[rank].append(span("optimizer", max(ends), end, step))
                self.events[rank].append(span("step", self.now, end, step))
            self.now = end
        return self

    def _run_replica(self, step, replica, factor, hidden_stage):
        ends = {}
        free = [self.now] * self.stages
        to_do = [list(order) for order in self._orders]
        while any(to_do):
            for stage, passes in enumerate(to_do):
                if not passes:
                    continue
                name, microbatch = passes[0]
                sender = stage - 1 if name == "forward" else stage + 1
                has_sender = 0 <= sender < self.stages
                if has_sender and (sender, *passes[0]) not in ends:
                    continue
                rank = stage * self.replicas + replica
                start = free[stage]
                if has_sender:
                    start = max(start, ends[sender, *passes[0]]) + _MESSAGE_MS
                    if stage != hidden_stage:
                        self._receive(rank, step, free[stage], start)
                took = (10 if name == "forward" else 20) * factor(step, rank, microbatch)
                free[stage] = ends[stage, *passes.pop(0)] = start + took
                self.events[rank].append(span(name, start, start + took, step))
        return {stage * self.replicas + replica: free[stage] for stage in range(self.stages)}

    def _receive(self, rank, step, start, end):
        if end > start:
            self.events[rank].append(span("recv", start, end, step, category="communication"))

    def _reduce(self, step, stage, ready):
        ranks = list(range(stage * self.replicas, (stage + 1) * self.replicas))
        if len(ranks) == 1:
            return ready[stage]
        end = max(ready[rank] for rank in ranks) + _ALL_REDUCE_MS
        for rank in ranks:
            self.events[rank].append(
                collective(ready[rank], end, step, step, group="dp", ranks=ranks)
            )
        return end
