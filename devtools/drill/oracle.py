"""Recomputes what the store must hold. It shares no code with the product, and drops no repeat."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import duckdb

from devtools.drill.archive import Archive
from devtools.drill.faulty_jobs import FIRST_WRONG_STEP, JOB_PREFIX, STEPS
from devtools.drill.trainer import RANKS, SPANS

# Rows are matched by what they say, not by the identity that the product gave them.
_EVENTS = f"""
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

# A summary has its step's times. One that was rebuilt from the events when the job had ended, in a
# file whose footer has the offset 0, counts as lost: it would hide whatever the workers lose.
_SUMMARIES = """
WITH expected AS (
    SELECT rank, step, start_ns, duration_ns AS span_ns,
        end_ns - coalesce(lag(end_ns) OVER (PARTITION BY rank ORDER BY step), start_ns) AS wall_ns
    FROM (SELECT *, start_ns + duration_ns AS end_ns FROM read_parquet($events) WHERE name = 'step')
), rebuilt AS (
    SELECT file_name FROM parquet_kv_metadata($files)
    WHERE key = 'ticktrace' AND regexp_matches(decode(value), '"offset":0,')
), actual AS (
    SELECT rank, step, start_ns, span_ns, duration_ns AS wall_ns, count(*) AS copies
    FROM read_parquet($files, filename = true) WHERE filename NOT IN (FROM rebuilt) GROUP BY ALL
)
SELECT
    count(expected.rank),
    count(*) FILTER (copies IS NULL),
    coalesce(sum(copies - 1), 0),
    count(*) FILTER (expected.rank IS NULL)
FROM expected FULL JOIN actual USING (rank, step, start_ns, span_ns, wall_ns)
"""
_INCIDENTS = f"""
WITH expected AS (
    SELECT '{JOB_PREFIX}' || n AS job, kind, first_step FROM range($jobs) AS jobs(n),
    (VALUES ('non_finite', {FIRST_WRONG_STEP}), ('dead', {STEPS - 1})) AS faults(kind, first_step)
), actual AS (
    SELECT job, kind, first_step, count(*) AS copies FROM read_parquet($files)
    WHERE end_ns >= start_ns AND ranks = [0] GROUP BY ALL
)
SELECT
    count(expected.job),
    count(*) FILTER (copies IS NULL),
    coalesce(sum(copies - 1), 0),
    count(*) FILTER (expected.job IS NULL)
FROM expected FULL JOIN actual USING (job, kind, first_step)
"""


class Verdict(NamedTuple):
    """How the store compares with what the job recorded."""

    # How many were expected.
    events: int
    flows: int
    summaries: int
    incidents: int

    # Of all four.
    lost: int  # expected rows that are not stored
    doubled: int  # further copies of a row
    unexpected: int  # stored rows that were not expected
    unexplained: int = 0  # steps that the damaged job lacks, and that were in no damaged file
    misread: int = 0  # reads of the running job that had a step twice, or lacked one
    premature: int = 0  # expiries of what was younger than the retention

    @property
    def passed(self) -> bool:
        """Whether the job has recorded something, and the store holds exactly that."""
        errors = self.lost + self.doubled + self.unexpected + self.unexplained
        errors += self.misread + self.premature
        return self.events > 0 and errors == 0


def judge(store: Path, archive: Archive, steps: Sequence[int], faulty_jobs: int) -> Verdict:
    """Compares the store with the jobs. `steps` has the number of steps that each rank reports."""
    event_files = archive.all_files(store, "events")
    step_files = archive.all_files(store, "steps")
    incident_files = str(store / "incidents" / f"{JOB_PREFIX}*" / "*.parquet")
    with duckdb.connect() as database:

        def ask(query: str, **parameters: object) -> tuple[int, ...]:
            (counts,) = database.execute(query, parameters).fetchall()
            return tuple(counts)

        events, flows, *of_events = ask(_EVENTS, steps=list(steps), files=event_files)
        summaries, *of_summaries = ask(_SUMMARIES, events=event_files, files=step_files)
        incidents, *of_incidents = ask(_INCIDENTS, jobs=faulty_jobs, files=incident_files)
    errors = map(sum, zip(of_events, of_summaries, of_incidents, strict=True))
    return Verdict(events, flows, summaries, incidents, *errors)
