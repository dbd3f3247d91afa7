"""MindData's pipelines: their operators' queues and the CPU, read as MindInsight does."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model.arrays import coded, numbers
from ticktrace_schemas.rows import Array, groups

_ROOT, _LOW_USAGE, _HIGH_USAGE, _STEP_DOWN = 0, 0.6, 0.8, 0.1


class PipelineOperator(NamedTuple):
    id: int
    name: str
    workers: int
    usage: float  # of its output queue
    children: list[int]


@dataclass
class MindDataPipeline:
    """One rank's. Its times are on a clock of its own, so they are not matched with steps."""

    first_batch_ns: int | None = None
    get_ns: list[int] = field(default_factory=lambda: [0, 0])  # the sum, and the count
    cpu: list[tuple[int, float]] = field(default_factory=list)
    # By the arguments that describe the operator: the sum of its queue's sizes, and their count.
    sizes: dict[str, Array] = field(default_factory=lambda: defaultdict(lambda: np.zeros(2)))

    @property
    def mean_get_ms(self) -> float | None:
        return round(self.get_ns[0] / self.get_ns[1] / 1e6, 3) if self.get_ns[1] else None

    @property
    def cpu_busy_percent(self) -> int | None:
        """From the first batch on."""
        during = [busy for ns, busy in self.cpu if ns >= (self.first_batch_ns or 0)]
        return round(float(np.mean(during))) if during else None

    def operators(self) -> list[PipelineOperator]:
        """From the last of the pipeline to the first."""
        found = (_operator(args, total / count) for args, (total, count) in self.sizes.items())
        return sorted(filter(None, found))

    def bottlenecks(self) -> list[str]:
        """A source with a low queue, and any operator whose queue is lower than its input's."""
        operators = [operator for operator in self.operators() if operator.id != _ROOT]
        usage = {operator.id: operator.usage for operator in operators}
        if all(share >= _HIGH_USAGE for share in usage.values()):
            return []
        return [
            operator.name
            for operator in reversed(operators)
            if any(usage.get(child, 0) - operator.usage > _STEP_DOWN for child in operator.children)
            or (not operator.children and operator.usage < _LOW_USAGE)
        ]


def add(loaders: dict[int, MindDataPipeline], rows: pa.Table) -> None:
    """Takes the events of the category `minddata`."""
    (names, name_texts), (args, args_texts) = coded(rows["name"]), coded(rows["args"])
    ranks, starts = numbers(rows["rank"]).astype(np.int64), numbers(rows["start_ns"])
    values, durations = numbers(rows["value"]), numbers(rows["duration_ns"])
    for key, at in groups(ranks << 32 | names).items():
        loader, name = (
            loaders.setdefault(key >> 32, MindDataPipeline()),
            name_texts[names[at[0]]].as_py(),
        )
        if name == "get batch":
            loader.get_ns = [
                loader.get_ns[0] + int(durations[at].sum()),
                loader.get_ns[1] + len(at),
            ]
        elif name == "host queue":
            loader.first_batch_ns = int(starts[at].min(initial=loader.first_batch_ns or 1 << 62))
        elif name == "cpu_busy_percent":
            loader.cpu += zip(starts[at].tolist(), values[at].tolist(), strict=True)
        elif name.endswith(" queue") and name != "device queue":
            for code, own in groups(args[at]).items():
                loader.sizes[args_texts[code].as_py()] += values[at[own]].sum(), len(own)


def _operator(args: str, mean_size: float) -> PipelineOperator | None:
    """None where a trace has such a counter without its description."""
    try:
        about: Any = json.loads(args)
        usage, children = mean_size / max(about["capacity"], 1), [*map(int, about["children"])]
        return PipelineOperator(
            int(about["id"]), str(about["operator"]), about["workers"], usage, children
        )
    except (ValueError, KeyError, TypeError):
        return None
