"""A table that each change writes anew, as the next of a folder's numbered files.

A file is created only if it is absent. So of two writers, one starts again.
"""

import re
from dataclasses import dataclass

from ticktrace_store.files import StoreFiles

_NAME = re.compile(r"([0-9]{8}|[1-9][0-9]{8,})\.parquet")


@dataclass(frozen=True)
class NumberedFiles:
    """The files of one such table. Only that of the highest number counts."""

    files: StoreFiles
    folder: str

    def path(self, number: int) -> str:
        """Returns a file's path within the store."""
        return f"{self.folder}/{number:08d}.parquet"

    def newest(self) -> int:
        """Lists the folder, and returns the highest number, or 0."""
        return max(self._numbers(), default=0)

    def remove_replaced(self) -> int:
        """Removes all files but the newest, and returns its number, or 0."""
        *replaced, newest = self._numbers() or [0]
        for number in replaced:
            self.files.remove(self.path(number))
        return newest

    def _numbers(self) -> list[int]:
        names = self.files.list_names(self.folder)
        return sorted(int(match[1]) for match in map(_NAME.fullmatch, names) if match)


def is_numbered(name: str) -> bool:
    """Whether a folder's file is named as one of its table's."""
    return bool(_NAME.fullmatch(name))
