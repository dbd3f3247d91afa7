"""One Parquet file of the store. Its footer lists all that its partition has stored so far."""

import io
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ticktrace_schemas.seen import Seen
from ticktrace_store import extent, layout
from ticktrace_store.extent import Cover, Extent
from ticktrace_store.files import Damaged, Files
from ticktrace_store.table import SCHEMA, TEXT_COLUMNS

_FOOTER_KEY = b"ticktrace"
_MARKS_EXPIRY_KEY = b"ticktrace.marks_expiry"
# Parquet checks its pages, and not its footer. Arrow aborts the process on some faults in that.
_CHECKSUM_KEY = b"ticktrace.footer_checksum"
_UNSEALED = b"crc32:--------"
_END_SIZE = 8  # the footer's length, and Parquet's magic number
_COUNTING = [field.name for field in SCHEMA if pa.types.is_integer(field.type)]


class Footer(NamedTuple):
    seen: Seen
    cover: Cover | None
    marks_expiry: bool  # Had the file before it expired, that would still be there, empty.


def encode(
    row_groups: Iterable[pa.Table], seen: Seen, offset: int, earlier: Cover
) -> tuple[bytes, int]:
    """The file and its number of rows. `seen` is read after the last row group."""
    buffer, count, extents = pa.BufferOutputStream(), 0, [earlier.extent]
    with pq.ParquetWriter(
        buffer,
        SCHEMA,
        compression="zstd",
        use_dictionary=TEXT_COLUMNS,
        column_encoding=dict.fromkeys(_COUNTING, "DELTA_BINARY_PACKED"),
        write_statistics=extent.COLUMNS,
        write_batch_size=8192,
        write_page_checksum=True,
        store_schema=False,  # Other readers get plain strings, not dictionaries.
    ) as writer:
        for rows in row_groups:
            writer.write_table(rows)
            count += len(rows)
            extents.append(Extent.of_rows(rows))
        footer = {"version": layout.FORMAT_VERSION, "offset": offset, "ranges": seen.bounds}
        footer["cover"] = {"first": earlier.first, **Extent.union(extents)._asdict()}
        text = json.dumps(footer, separators=(",", ":"))
        writer.add_key_value_metadata(_metadata(text))
    return _sealed(buffer.getvalue().to_pybytes()), count


def emptied(parquet: pq.ParquetFile) -> bytes:
    """A file with the same footer and no rows."""
    buffer = pa.BufferOutputStream()
    with pq.ParquetWriter(buffer, SCHEMA, store_schema=False) as writer:
        writer.add_key_value_metadata(_metadata(parquet.metadata.metadata[_FOOTER_KEY]))
    return _sealed(bytes(buffer.getvalue()))


def _metadata(footer: str | bytes) -> dict[bytes, str | bytes]:
    return {_FOOTER_KEY: footer, _MARKS_EXPIRY_KEY: "1", _CHECKSUM_KEY: _UNSEALED}


def _sealed(data: bytes) -> bytes:
    before, _, after = data.rpartition(_UNSEALED)
    return b"".join([before, _checksum(_raw_footer(io.BytesIO(data))), after])


def _checksum(unsealed_footer: bytes) -> bytes:
    return b"crc32:%08x" % zlib.crc32(unsealed_footer)


def _raw_footer(file: IO[bytes]) -> bytes:
    file.seek(-_END_SIZE, os.SEEK_END)
    size = int.from_bytes(file.read(4), "little")
    file.seek(-_END_SIZE - size, os.SEEK_END)
    return file.read(size)


@contextmanager
def open_file(files: Files, path: str) -> Iterator[tuple[pq.ParquetFile, Footer]]:
    """Raises Damaged, also for what the block reads."""
    with files.open(path) as file:
        try:
            parquet = pq.ParquetFile(
                file, read_dictionary=TEXT_COLUMNS, page_checksum_verification=True
            )
            metadata = parquet.metadata.metadata or {}
            if stated := metadata.get(_CHECKSUM_KEY):
                _check_checksum(file, stated)
            else:
                _check_columns(parquet.schema_arrow)
            yield parquet, _footer(metadata, files.describe(path))
        except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
            if _is_passing(error):
                raise
            raise Damaged(files, path, f"not a ticktrace data file: {error}") from None


def _check_checksum(file: IO[bytes], stated: bytes) -> None:
    if _checksum(_raw_footer(file).replace(stated, _UNSEALED)) != stated:
        raise ValueError("its footer has the wrong checksum")


def _check_columns(schema: pa.Schema) -> None:
    """For a footer without a checksum: it has the columns that readers count on."""
    if any(schema.field(field.name).type != field.type for field in SCHEMA):
        raise ValueError("a column has another type")


def _footer(metadata: dict[bytes, bytes], where: str) -> Footer:
    footer = json.loads(metadata[_FOOTER_KEY])
    layout.check_version(footer, where)
    told = footer.get("cover")
    cover = told and Cover(told["first"], Extent(told["bounds"], told["has_stepless"]))
    return Footer(Seen(footer["ranges"]), cover, _MARKS_EXPIRY_KEY in metadata)


def _is_passing(error: Exception) -> bool:
    """Arrow says that it cannot decode something by a plain OSError without a number."""
    if isinstance(error, OSError):
        return type(error) is not OSError or error.errno is not None
    return isinstance(error, MemoryError)
