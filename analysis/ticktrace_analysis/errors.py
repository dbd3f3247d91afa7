"""Keeps a fault in one rule or one source of evidence from costing the rest of a diagnosis."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("ticktrace.diagnosis")
# A program that has not set up logging prints nothing: it has the failure as a blind spot.
logger.addHandler(logging.NullHandler())


class ErrorLog:
    """The parts of diagnosis that have raised an exception on one job."""

    def __init__(self) -> None:
        # Each maps a part's name to its exception, as text.
        self.failed_rules: dict[str, str] = {}  # in the latest diagnosis
        self.failed_passes: dict[str, str] = {}  # in the latest diagnosis
        self.failed_sources: dict[str, str] = {}  # at any time, since those events are gone
        self._logged: set[str] = set()
        self._counts = Counter[str]()

    def begin_diagnosis(self) -> None:
        """Forgets the rules and passes that failed last time, since they run again."""
        self.failed_rules.clear()
        self.failed_passes.clear()

    @contextmanager
    def guard_rule(self, name: str) -> Iterator[None]:
        """Logs, counts and records an exception in the block, instead of raising it."""
        try:
            yield
        except Exception as error:
            self.failed_rules[name] = self._note(name, error)

    @contextmanager
    def guard_pass(self, name: str) -> Iterator[None]:
        """Does what `guard_rule` does, for a pass that works on all rules' candidates."""
        try:
            yield
        except Exception as error:
            self.failed_passes[name] = self._note(name, error)

    @contextmanager
    def guard_source(self, name: str) -> Iterator[None]:
        """Does what `guard_rule` does, for code that takes in events."""
        try:
            yield
        except Exception as error:
            self.failed_sources[name] = self._note(name, error)

    def take_counts(self) -> Counter[str]:
        """How many exceptions each part has raised since the last call."""
        counts = self._counts
        self._counts = Counter()
        return counts

    def _note(self, name: str, error: Exception) -> str:
        self._counts[name] += 1
        if name not in self._logged:  # A running job is diagnosed every second.
            self._logged.add(name)
            logger.error("%s has failed, and the diagnosis goes on", name, exc_info=error)
        return f"{type(error).__name__}: {error}"
