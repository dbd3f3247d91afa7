"""The drill's own way to the store's files, in a folder or on S3."""

import posixpath
from contextlib import suppress
from pathlib import Path

import fsspec


class Store:
    """Paths are relative to the store."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._fs, self._root = fsspec.url_to_fs(location, use_listings_cache=False)

    def written_seconds(self, folder: str) -> dict[str, float]:
        """Returns when each of a folder's files was written, by path."""
        infos = []
        with suppress(FileNotFoundError):
            infos = self._fs.ls(f"{self._root}/{folder}", detail=True)
        return {
            posixpath.relpath(info["name"], self._root): (
                info["mtime"] if "mtime" in info else info["LastModified"].timestamp()
            )
            for info in infos
        }

    def read(self, path: str) -> bytes:
        """Returns a file's content."""
        return bytes(self._fs.cat_file(f"{self._root}/{path}"))

    def overwrite(self, path: str, content: bytes | None) -> None:
        """Gives a file another content, or with None removes it."""
        if content is None:
            self._fs.rm_file(f"{self._root}/{path}")
        else:
            self._fs.pipe_file(f"{self._root}/{path}", content)

    def as_folder(self, folder: Path) -> Path:
        """Returns the store's folder, or copies it into this one."""
        if "://" not in self.location:
            return Path(self.location)
        self._fs.get(f"{self._root}/", str(folder), recursive=True)
        return folder
