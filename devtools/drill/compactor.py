"""Runs `ticktrace compact` again and again.

It prints a line, and waits a moment, before it creates or removes a data file.
"""

import sys
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from ticktrace_cli.store.compacting import compact
from ticktrace_settings.settings import Settings
from ticktrace_store.files import StoreFiles
from ticktrace_store.layout import Table

_DELAY_SECONDS = 0.05
WRITING = "writing"
_PAUSE_SECONDS = 0.5


def _delayed(operation: Callable[..., Any]) -> Callable[..., Any]:
    def call(files: StoreFiles, path: str, *more: Any) -> Any:
        if path.startswith(tuple(Table)):
            print(WRITING, flush=True)
            time.sleep(_DELAY_SECONDS)
        return operation(files, path, *more)

    return call


def main(store: str, job: str, retention: str) -> None:
    """Without a `retention` it only merges."""
    for name in ("create", "remove"):
        patch.object(StoreFiles, name, _delayed(getattr(StoreFiles, name))).start()
    while True:
        compact(Settings.resolve(store=store), job, retention or None, None)
        time.sleep(_PAUSE_SECONDS)


if __name__ == "__main__":
    main(*sys.argv[1:])
