"""The one function that sums up a step. It needs only the spans of that step's own stream."""

import numpy as np

from ticktrace_analysis.model.parts import Part, Trait
from ticktrace_analysis.summaries import resource_samples, samples
from ticktrace_analysis.summaries.accounting import Accounting
from ticktrace_analysis.summaries.axis import Axis
from ticktrace_analysis.summaries.cells import Cells
from ticktrace_schemas.rows import Array
from ticktrace_schemas.sparse import SparseTable
from ticktrace_schemas.steps import PASS_COUNTS, StepFlag

MAX_COLLECTIVES = 16_000  # that are listed for one step; its parts count them all

_COUNTED_PARTS = (Part.BACKWARD, Part.FORWARD, Part.DATA, Part.COLLECTIVE)  # as in PASS_COUNTS


def sum_up(cells: Cells, spans: SparseTable) -> tuple[dict[str, Array], SparseTable]:
    """The measured columns of each cell's row, and all cells' collectives in their order.

    Each span has its `cell`. A cell that none has gets a row that means nothing.
    """
    cell = spans["cell"]
    is_sample = spans["sample"] > 0
    accounting = Accounting(cells, spans.where(~is_sample))
    columns = {f"{name}_ns": np.rint(ns) for name, ns in accounting.divide().items()}
    columns |= {"step": cells.number, "start_ns": cells.start, "span_ns": cells.end - cells.start}
    columns |= samples.count(spans["sample"][is_sample], cell[is_sample], cells.count)
    is_resource = spans["sample"] == samples.Sample.RESOURCE
    columns |= resource_samples.sum_up(spans.where(is_resource), cells.count)
    if "loader_start_ns" in columns:  # A device's work may hide some of it.
        columns["loader_start_ns"] = np.minimum(columns["loader_start_ns"], columns["data_ns"])

    is_by_host = spans["traits"] & (Trait.WAIT | Trait.ON_DEVICE) == 0
    for name, part in zip(PASS_COUNTS, _COUNTED_PARTS, strict=True):
        columns[name] = np.bincount(
            cell[is_by_host & (spans["part"] == part)], minlength=cells.count
        )
    is_on_device = np.zeros(cells.count, bool)
    is_on_device[cell[spans["traits"] & Trait.ON_DEVICE > 0]] = True
    columns["flags"] = is_on_device * np.uint8(StepFlag.ON_DEVICE)
    if is_on_device.any():
        is_loading = (spans["part"] == Part.DATA) & (spans["tid"] == cells.tid[cell])
        columns["loading_ns"] = _whole_ns(cells, spans.where(is_loading & is_on_device[cell]))

    collectives, of_cell = accounting.collectives()
    counts = np.bincount(of_cell, minlength=cells.count)
    if counts.max() > MAX_COLLECTIVES:
        first_of_cell = np.cumsum(counts) - counts
        position_in_cell = np.arange(len(of_cell)) - first_of_cell[of_cell]
        collectives = collectives.where(position_in_cell < MAX_COLLECTIVES)
    columns["collectives"] = counts.clip(max=MAX_COLLECTIVES)
    return columns, collectives


def _whole_ns(cells: Cells, spans: SparseTable) -> Array:
    """For each cell, the time that its spans cover, also before the cell's own time begins."""
    starts = cells.gap_start.copy()
    np.minimum.at(starts, spans["cell"], spans["start"])
    axis = Axis(cells, spans, starts)
    return np.rint(axis.covered(axis.end))
