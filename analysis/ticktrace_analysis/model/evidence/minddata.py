"""MindData's pipelines: their operators' queues and the CPU, read as MindInsight does."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model.arrays import INT64_MAX, dictionary_codes, numbers
from ticktrace_analysis.model.evidence.source import EvidenceSource
from ticktrace_schemas.rows import MINDDATA_CATEGORY, Array, positions_by_key

_ROOT_OPERATOR = 0  # the last of the pipeline, which feeds the trainer
_LOW_USAGE = 0.6
_HIGH_USAGE = 0.8
_MIN_USAGE_DROP = 0.1  # from an operator's input queue to its output queue


class PipelineOperator(NamedTuple):
    """One operator of a MindData pipeline."""

    id: int
    name: str
    workers: int
    usage: float  # how full its output queue is on average, from 0 to 1
    children: list[int]  # the operators that feed it


@dataclass
class _Mean:
    total: float = 0
    count: int = 0

    def add(self, values: Array) -> None:
        self.total += float(values.sum())
        self.count += len(values)

    @property
    def value(self) -> float:
        return self.total / self.count


@dataclass
class MindDataPipeline:
    """One rank's pipeline. Its times are on a clock of its own, so are not matched with steps."""

    first_batch_ns: int | None = None
    get_ns: _Mean = field(default_factory=_Mean)
    cpu_samples: list[tuple[int, float]] = field(default_factory=list)  # ns and percent
    # By the arguments that describe an operator: the length of its output queue.
    queue_lengths: dict[str, _Mean] = field(default_factory=lambda: defaultdict(_Mean))

    @property
    def mean_get_ms(self) -> float | None:
        """How long the trainer takes to get a batch."""
        return round(self.get_ns.value / 1e6, 3) if self.get_ns.count else None

    @property
    def cpu_busy_percent(self) -> int | None:
        """The CPU's mean load from the first batch on."""
        since_ns = self.first_batch_ns or 0
        during = [percent for ns, percent in self.cpu_samples if ns >= since_ns]
        return round(float(np.mean(during))) if during else None

    def operators(self) -> list[PipelineOperator]:
        """Its operators, from the last of the pipeline to the first."""
        operators = (_operator(args, length.value) for args, length in self.queue_lengths.items())
        return sorted(filter(None, operators))

    def bottlenecks(self) -> list[str]:
        """The sources with a low queue, and the operators whose queue is lower than an input's."""
        operators = [operator for operator in self.operators() if operator.id != _ROOT_OPERATOR]
        usages = {operator.id: operator.usage for operator in operators}
        if all(usage >= _HIGH_USAGE for usage in usages.values()):
            return []
        return [each.name for each in reversed(operators) if _is_bottleneck(each, usages)]


def _is_bottleneck(operator: PipelineOperator, usages: dict[int, float]) -> bool:
    if not operator.children:
        return operator.usage < _LOW_USAGE
    fullest_input = max(usages.get(child, 0) for child in operator.children)
    return fullest_input - operator.usage > _MIN_USAGE_DROP


def _operator(args: str, mean_length: float) -> PipelineOperator | None:
    """None where a trace has such a counter without its description."""
    try:
        description: Any = json.loads(args)
        return PipelineOperator(
            id=int(description["id"]),
            name=str(description["operator"]),
            workers=description["workers"],
            usage=mean_length / max(description["capacity"], 1),
            children=[int(child) for child in description["children"]],
        )
    except (ValueError, KeyError, TypeError):
        return None


class MindData(EvidenceSource):
    """The events that `import` makes of MindData's profiles."""

    takes = ("category", MINDDATA_CATEGORY)

    def __init__(self, max_steps: int) -> None:
        super().__init__(max_steps)
        self.pipelines: dict[int, MindDataPipeline] = {}  # by rank

    def add(self, rows: pa.Table) -> None:
        name_codes, names = dictionary_codes(rows["name"])
        args_codes, args = dictionary_codes(rows["args"])
        ranks = numbers(rows["rank"]).astype(np.int64)
        starts_ns = numbers(rows["start_ns"])
        durations_ns = numbers(rows["duration_ns"])
        values = numbers(rows["value"])
        for chosen in positions_by_key(ranks * len(names) + name_codes).values():
            pipeline = self.pipelines.setdefault(int(ranks[chosen[0]]), MindDataPipeline())
            name = names[name_codes[chosen[0]]].as_py()
            if name == "get batch":
                pipeline.get_ns.add(durations_ns[chosen])
            elif name == "host queue":
                known_ns = pipeline.first_batch_ns or INT64_MAX
                pipeline.first_batch_ns = int(starts_ns[chosen].min(initial=known_ns))
            elif name == "cpu_busy_percent":
                samples = zip(starts_ns[chosen].tolist(), values[chosen].tolist(), strict=True)
                pipeline.cpu_samples += samples
            elif name.endswith(" queue") and name != "device queue":
                for code, of_operator in positions_by_key(args_codes[chosen]).items():
                    pipeline.queue_lengths[args[code].as_py()].add(values[chosen[of_operator]])
