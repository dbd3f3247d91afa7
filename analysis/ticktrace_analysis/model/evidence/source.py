"""What a source of evidence is."""

from abc import ABC, abstractmethod
from typing import ClassVar, TypeVar

import pyarrow as pa

from ticktrace_schemas.rows import Array
from ticktrace_schemas.sparse import SparseTable


class EvidenceSource(ABC):
    """Gathers one kind of event of one attempt, for rules to read by `job.evidence(TheClass)`.

    It is called from one thread, and must not block. It gets each event once, but ranks come in
    any order. A call that raises is logged, counted and shown as a blind spot, and not repeated.
    """

    # It gets the events whose "kind", "category" or "name", as the first item says, is any other.
    takes: ClassVar[tuple[str, ...]]

    def __init__(self, max_steps: int) -> None:
        """`max_steps` is how many steps the history keeps, by which to bound what is held here."""
        self.max_steps = max_steps

    @abstractmethod
    def add(self, rows: pa.Table) -> None:
        """Takes some events. Their `step` column has places, as `job.times.steps` has."""

    def add_steps(self, places: Array, rows: SparseTable) -> None:  # noqa: B027
        """Takes step summaries, which count the counters that every step has."""

    def settle(self, complete_below: float, first_kept_step: int) -> None:  # noqa: B027
        """Says which steps will get no more events, and which are too old to be asked about."""


SomeSource = TypeVar("SomeSource", bound=EvidenceSource)
