"""The steps that automatic captures have slowed. They say nothing of the job's own pace."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from ticktrace._shared.automatic_captures import STEP_MARK
from ticktrace_analysis.model.arrays import numbers
from ticktrace_analysis.model.evidence.source import EvidenceSource
from ticktrace_analysis.model.waiting_steps import PlacedSteps

_MAX_MARKS = 10_000  # A capture leaves a few, which are needed only until their steps are settled.


class CapturedSteps(EvidenceSource):
    """The places of the steps that any rank has recorded for an automatic capture."""

    takes = ("name", STEP_MARK)

    def __init__(self, max_steps: int) -> None:
        super().__init__(max_steps)
        self._places: deque[int] = deque(maxlen=_MAX_MARKS)

    def add(self, rows: pa.Table) -> None:
        self._places += (place for place in numbers(rows["step"]).tolist() if place >= 0)

    def leave_out(self, blocks: Iterable[PlacedSteps]) -> Iterator[PlacedSteps]:
        """The other steps. The one after a capture goes too: ranks wait in it for the saving."""
        for block in blocks:
            if self._places:
                recorded = np.array(self._places)
                block = block.where(~np.isin(block.places, [recorded, recorded + 1]))
            if len(block.rows):
                yield block
