"""Recomputes what the store must hold. It shares no code with the product, and drops no repeat."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import duckdb

from devtools.drill.trainer import RANKS, SPANS

# Rows are matched by what they say, not by the identity that the product gave them.
_COMPARISON = f"""
WITH steps AS (
    SELECT n::INT AS rank, unnest(range($steps[n + 1])) AS step, (n + {RANKS - 1}) % {RANKS} AS peer
    FROM range({RANKS}) AS ranks(n)
), expected(rank, step, kind, name, detail) AS (
    SELECT rank, step, 'span', 'op' || n, '{{}}' FROM steps, range({SPANS}) AS spans(n)
    UNION ALL SELECT rank, step, 'span', 'step', '{{}}' FROM steps
    UNION ALL SELECT rank, step, 'mark', 'mark', '{{"at":' || step || '}}' FROM steps
    UNION ALL SELECT rank, step, 'counter', 'counter', (rank + step / 2)::DOUBLE::TEXT FROM steps
    UNION ALL SELECT rank, step, 'flow_start', 'flow', '{{"key":"' || rank || '/' || step || '"}}'
        FROM steps
    UNION ALL SELECT rank, step, 'flow_end', 'flow', '{{"key":"' || peer || '/' || step || '"}}'
        FROM steps
    UNION ALL SELECT rank, step, 'flow', 'flow', '{{"key":"' || peer || '/' || step || '"}}'
        FROM steps WHERE step < $steps[peer + 1]
), stored AS (
    SELECT * FROM read_parquet($files)
), actual AS (
    SELECT rank, step, kind, name, coalesce(value::TEXT, args) AS detail, count(*) AS copies
    FROM (
        SELECT rank, step, kind, name, value, args FROM stored WHERE kind != 'flow'
        UNION ALL
        -- A flow is known by the start that it points to.
        SELECT rank, step, kind, name, value, starts.key FROM stored LEFT JOIN (
            SELECT stream, index, min(args) AS key FROM stored
            WHERE kind = 'flow_start' GROUP BY ALL
        ) AS starts ON (starts.stream, starts.index) = (peer_stream, peer_index)
        WHERE kind = 'flow'
    ) GROUP BY ALL
)
SELECT
    count(expected.kind) FILTER (expected.kind != 'flow'),
    count(expected.kind) FILTER (expected.kind = 'flow'),
    count(*) FILTER (copies IS NULL),
    coalesce(sum(copies - 1), 0),
    count(*) FILTER (expected.kind IS NULL)
FROM expected FULL JOIN actual USING (rank, step, kind, name, detail)
"""


class Verdict(NamedTuple):
    """How the store compares with what the job recorded."""

    events: int  # that were expected
    flows: int  # that were expected
    lost: int  # expected rows that are not stored
    doubled: int  # further copies of a row
    unexpected: int  # stored rows that were not expected
    unexplained: int = 0  # steps that the damaged job lacks, and that were in no damaged file

    @property
    def passed(self) -> bool:
        """Whether the job has recorded something, and the store holds exactly that."""
        errors = self.lost + self.doubled + self.unexpected + self.unexplained
        return self.events > 0 and errors == 0


def judge(store: Path, steps: Sequence[int]) -> Verdict:
    """Compares the store with the job. `steps` has the number of steps that each rank reports."""
    parameters = {"steps": list(steps), "files": str(store / "events" / "drill" / "*.parquet")}
    with duckdb.connect() as database:
        (counts,) = database.execute(_COMPARISON, parameters).fetchall()
    return Verdict(*counts)
