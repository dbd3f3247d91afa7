"""What a source of evidence is."""

from abc import ABC, abstractmethod
from typing import ClassVar, TypeVar

import pyarrow as pa


class EvidenceSource(ABC):
    """Gathers one kind of event of one attempt, for rules to read by `job.evidence(TheClass)`.

    It is called from one thread, and must not block. It gets each event once, but ranks come in
    any order. A call that raises is logged, counted and shown as a blind spot, and not repeated.
    """

    # It gets the rows of the store's table in which this column has this text.
    takes: ClassVar[tuple[str, str]]

    def __init__(self, max_steps: int) -> None:
        """`max_steps` is how many steps the history keeps, by which to bound what is held here."""
        self.max_steps = max_steps

    @abstractmethod
    def add(self, rows: pa.Table) -> None:
        """Takes some events. Their `step` column has places, as `job.times.steps` has."""

    def settle(self, complete_below: float, first_kept_step: int) -> None:  # noqa: B027
        """Says which steps will get no more events, and which are too old to be asked about."""


SomeSource = TypeVar("SomeSource", bound=EvidenceSource)
