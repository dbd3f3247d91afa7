"""Where each rank's step time goes."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

PHASES = ("data", "forward", "backward", "optimizer")
COLUMNS = ["rank", "stream", "kind", "category", "name", "step", "duration_ns", "unfinished"]


@dataclass(frozen=True)
class RankSummary:
    rank: int
    steps: int
    median_ns: dict[str, float]  # for "step", each phase and "collective": the time in one step


def summarise(rows: pa.Table) -> list[RankSummary]:
    name, category = pc.field("name"), pc.field("category")
    spans = rows.filter(
        (pc.field("kind") == "span")
        & ~pc.field("unfinished")
        & pc.field("step").is_valid()
        & (name.isin(["step", *PHASES]) | (category == "collective"))
    )
    is_collective = pc.is_in(spans["category"], pa.array(["collective"]))
    part = pc.if_else(is_collective, "collective", pc.cast(spans["name"], pa.string()))
    per_step = (
        spans.append_column("part", part)
        .group_by(["rank", "stream", "step", "part"])
        .aggregate([("duration_ns", "sum")])
    )
    per_rank = per_step.group_by(["rank", "part"]).aggregate([("duration_ns_sum", "list")])
    times: dict[int, dict[str, list[int]]] = {}
    for row in per_rank.to_pylist():
        times.setdefault(row["rank"], {})[row["part"]] = row["duration_ns_sum_list"]
    return [
        RankSummary(rank, len(parts["step"]), {p: float(np.median(ns)) for p, ns in parts.items()})
        for rank, parts in sorted(times.items())
        if "step" in parts
    ]
