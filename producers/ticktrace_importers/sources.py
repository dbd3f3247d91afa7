"""Finds the files to import, and the ranks that their names suggest."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_RANK = re.compile(r"rank[-_]?([0-9]{1,9})(?![0-9])", re.IGNORECASE)
_SUFFIXES = (".json", ".json.gz", ".jsonl", ".jsonl.gz")


@dataclass(frozen=True)
class Source:
    path: Path
    rank: int
    named: bool  # by the user, not found in a folder


def find(path: Path) -> Iterator[Source]:
    """The file itself, or every JSON file below the folder but hidden ones."""
    if not path.is_dir():
        yield Source(path, _rank(path), named=True)
        return
    for found in sorted(path.rglob("*")):
        hidden = any(part.startswith(".") for part in found.relative_to(path).parts)
        if found.name.lower().endswith(_SUFFIXES) and not hidden and not found.is_dir():
            yield Source(found, _rank(found), named=False)


def _rank(path: Path) -> int:
    """It depends on the file's place alone, so the file is the same stream however it is named."""
    for name in (path.name, Path(os.path.abspath(path)).parent.name):
        if match := _RANK.search(name):
            return int(match[1])
    return 0
