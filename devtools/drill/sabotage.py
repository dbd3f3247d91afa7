"""Runs a ticktrace command with one guarantee broken on purpose, to show that the drill notices."""

import sys
from collections.abc import Callable
from unittest.mock import patch

from ticktrace_cli.main import main
from ticktrace_schemas.seen import SeenEvents
from ticktrace_sinks.traces import TraceSink

SABOTAGES: dict[str, Callable[[], object]] = {
    # Every range of indexes is taken for new.
    "dedupe": patch.object(SeenEvents, "_add", lambda seen, key, low, high: [(low, high)]).start,
    # The sink commits its offsets before their file is written.
    "commit-order": patch.object(
        TraceSink, "oldest_held_offset", lambda sink, partition: None
    ).start,
}

if __name__ == "__main__":
    SABOTAGES[sys.argv.pop(1)]()
    main()
