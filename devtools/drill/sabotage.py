"""Runs a ticktrace command with one guarantee broken on purpose, to show that the drill notices."""

import sys
from collections.abc import Callable
from unittest.mock import patch

from ticktrace_cli.main import main
from ticktrace_processors.summarize import Summarize
from ticktrace_schemas.seen import SeenEvents
from ticktrace_sinks.traces import TraceSink


def _break_dedupe() -> None:
    """Makes every range of indexes count as new."""
    add = SeenEvents._add

    def add_as_new(seen: SeenEvents, key: str, low: int, high: int) -> list[tuple[int, int]]:
        add(seen, key, low, high)
        return [(low, high)]

    patch.object(SeenEvents, "_add", add_as_new).start()


def _break_commit_order() -> None:
    """Makes the sink commit its offsets before their file is written."""
    patch.object(TraceSink, "oldest_held_offset", lambda sink, partition: None).start()


def _break_held_steps() -> None:
    """Makes `summarize` commit past the spans of the steps that it has not closed."""
    patch.object(Summarize, "oldest_held_offset", lambda stage, partition: None).start()


SABOTAGES: dict[str, Callable[[], None]] = {
    "dedupe": _break_dedupe,
    "commit-order": _break_commit_order,
    "held-steps": _break_held_steps,
}

if __name__ == "__main__":
    SABOTAGES[sys.argv.pop(1)]()
    main()
