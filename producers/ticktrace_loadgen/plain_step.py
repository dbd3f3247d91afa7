"""A plain step: data-parallel, with as many spans as are asked for."""

from ticktrace_loadgen.plan import StepPlan
from ticktrace_loadgen.recorder import Recorder
from ticktrace_loadgen.shape import MIN_SPANS, PlantedFault
from ticktrace_schemas.batch import StringTable
from ticktrace_schemas.rows import Array, EventKind, StreamRole

_DATA_SHARE = 0.02
_FORWARD_SHARE = 0.28
_BACKWARD_SHARE = 0.55
_LAYER_NAMES = 48


class PlainStep:
    """Records a step up to its all-reduce, which averages the gradients."""

    all_reduce_share = 0.08
    all_reduce_bytes = 1 << 28
    optimizer_args = ""

    def __init__(self, spans: int, texts: StringTable) -> None:
        self._layers = spans - MIN_SPANS
        self._texts = texts

    def record(self, plan: StepPlan, starts: Array) -> tuple[list[Recorder], Array]:
        """Returns the trainers, and when each has taken its batch."""
        trainers = Recorder(StreamRole.TRAINER, slice(0, plan.shape.ranks), starts, self._texts)
        flows = plan.shape.flows_in_step
        with trainers.span("data", "model"):
            trainers.flow_halves(EventKind.FLOW_START, plan.numbers, flows)
            trainers.spend(plan.duration(_DATA_SHARE) + plan.delay(PlantedFault.STARVATION))
        taken = trainers.now
        with trainers.span("forward", "model"):
            trainers.flow_halves(EventKind.FLOW_END, plan.numbers, flows)
            trainers.spend(plan.stall())
            _run_layers(plan, trainers, self._layers // 2, plan.duration(_FORWARD_SHARE))
        with trainers.span("backward", "model"):
            duration = plan.duration(_BACKWARD_SHARE) + plan.delay(PlantedFault.STRAGGLER)
            _run_layers(plan, trainers, self._layers - self._layers // 2, duration)
        return [trainers], taken


def _run_layers(plan: StepPlan, trainers: Recorder, count: int, duration: Array) -> None:
    """Spends a phase's duration, most of it in the spans of so many layers."""
    start = trainers.now
    slot = duration // max(count, 1)
    for index in range(count):
        trainers.now = start + index * slot
        with trainers.span(f"layer{index % _LAYER_NAMES}", "model"):
            trainers.spend(slot * plan.random.integers(500, 950, slot.shape) // 1000)
    trainers.now = start + duration
