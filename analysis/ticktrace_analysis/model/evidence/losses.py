"""The loss of each backward pass, and the steps in which it is not finite."""

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model.arrays import equals, numbers
from ticktrace_analysis.model.evidence import probes
from ticktrace_analysis.model.evidence.probes import NonFiniteSteps
from ticktrace_analysis.model.evidence.source import EvidenceSource
from ticktrace_schemas.rows import positions_by_key


class Losses(EvidenceSource):
    """The counter `training loss`. It keeps only the values that may begin a run of wrong ones."""

    takes = ("category", "loss")

    def __init__(self, max_steps: int) -> None:
        super().__init__(max_steps)
        self.last_step = -1  # that has a loss
        self.non_finite = NonFiniteSteps()

    def add(self, rows: pa.Table) -> None:
        is_loss = equals(rows["kind"], "counter") & equals(rows["name"], "training loss")
        steps = numbers(rows["step"])
        by_step = self.non_finite.by_step
        for step in np.unique(steps[is_loss]).tolist():
            by_step.setdefault(step, [])
            self.last_step = max(self.last_step, step)

        wrong = np.flatnonzero(is_loss & ~np.isfinite(numbers(rows["value"], 0)))
        for step, of_step in sorted(positions_by_key(steps[wrong]).items()):
            # Once a NaN has spread, every rank has one in every step, and one of those is enough.
            is_inside_run = step > 0 and by_step.get(step - 1)
            if not is_inside_run:
                by_step[step] += probes.read(rows.take(wrong[of_step]))
            elif not by_step[step]:
                by_step[step] += probes.read(rows.take(wrong[of_step[:1]]))

    def settle(self, complete_below: float, first_kept_step: int) -> None:
        self.non_finite.forget_inner_steps(complete_below)
