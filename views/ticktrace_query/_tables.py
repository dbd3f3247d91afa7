"""Warnings travel with a table, in its schema's metadata."""

import json
from collections.abc import Iterable

import pyarrow as pa

_KEY = b"ticktrace.warnings"


def with_warnings(table: pa.Table, warnings: Iterable[str]) -> pa.Table:
    """The same table, carrying these warnings."""
    return table.replace_schema_metadata({_KEY: json.dumps(list(warnings))})


def warnings_of(table: pa.Table) -> list[str]:
    """Why a table from `jobs`, `steps` or `events` may be incomplete. Empty if it is whole.

    Example:
        >>> for warning in ticktrace_query.warnings_of(traces.jobs()):
        ...     print(warning)
    """
    return list(json.loads((table.schema.metadata or {}).get(_KEY, "[]")))
