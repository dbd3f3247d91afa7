"""Keeps the number of a chain's newest commit, so that a writer need not list the chain."""

from ticktrace_store import layout
from ticktrace_store.files import StoreFiles
from ticktrace_store.layout import Table


class Head:
    """A number that any writer may raise, and that a stalled one cannot lower.

    It is the highest of a few empty files' names. It may lag behind the chain, but no data file is
    removed before the head has reached it.
    """

    def __init__(self, files: StoreFiles, job: str, partition: int, table: Table) -> None:
        self._files = files
        self._folder = layout.heads_folder(job)
        self._prefix = f"{table}-{partition:04d}-"
        self._listed: list[int] = []

    def read(self) -> int:
        """Returns the number, or 0 if there is none."""
        names = self._files.list_names(self._folder)
        numbers = (name.removeprefix(self._prefix) for name in names)
        self._listed = [int(number) for number in numbers if number.isdecimal()]
        return max(self._listed, default=0)

    def replace_with(self, number: int) -> None:
        """Puts a number in the place of those that `read` has last seen."""
        if number and number not in self._listed:
            self._files.create(self._path(number), b"")
        for listed in self._listed:
            if listed != number:
                self._files.remove(self._path(listed))

    def raise_to(self, number: int) -> None:
        """Sets the number, unless it is as high already."""
        if self.read() < number:
            self.replace_with(number)

    def _path(self, number: int) -> str:
        return f"{self._folder}/{self._prefix}{number:08d}"
