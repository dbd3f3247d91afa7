"""The loss of each backward pass, and the steps in which it is not finite."""

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model.arrays import distinct, equals, numbers
from ticktrace_analysis.model.evidence import probes
from ticktrace_analysis.model.evidence.probes import NonFiniteSteps
from ticktrace_analysis.model.evidence.source import EvidenceSource
from ticktrace_schemas.rows import Array, positions_by_key
from ticktrace_schemas.sparse import SparseTable

NAME = "training loss"
CATEGORY = "loss"


class Losses(EvidenceSource):
    """The counter `training loss`. It keeps only the values that may begin a run of wrong ones."""

    takes = ("category", CATEGORY)

    def __init__(self, max_steps: int) -> None:
        super().__init__(max_steps)
        self.last_step = -1  # that has a loss
        self.non_finite = NonFiniteSteps()
        self._finite_steps = [np.zeros(0, np.int64)]  # that summaries have counted a loss in

    def add(self, rows: pa.Table) -> None:
        is_loss = equals(rows["kind"], "counter") & equals(rows["name"], NAME)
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

    def add_steps(self, places: Array, rows: SparseTable) -> None:
        if "losses" not in rows.arrays:
            return
        steps, _ = distinct(places[rows["losses"] > 0])
        self._finite_steps.append(steps)

    def settle(self, complete_below: float, first_kept_step: int) -> None:
        """Of the steps with a finite loss, only those beside a wrong one and the last matter."""
        finite = np.unique(np.concatenate(self._finite_steps))
        by_step = self.non_finite.by_step
        wrong = np.array([step for step, probes in by_step.items() if probes], np.int64)
        after_wrong = np.searchsorted(finite, wrong, "right")
        for step in {
            *finite[after_wrong[after_wrong < len(finite)]].tolist(),
            *finite[-1:].tolist(),
        }:
            by_step.setdefault(step, [])
            self.last_step = max(self.last_step, step)
        self._finite_steps = [finite[finite >= complete_below]]
        self.non_finite.forget_inner_steps(complete_below)
