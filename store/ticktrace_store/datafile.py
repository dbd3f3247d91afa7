"""One Parquet file of the store. Its footer lists all that its partition has stored so far."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.seen import Seen
from ticktrace_store import extent, layout
from ticktrace_store.extent import Cover, Extent
from ticktrace_store.files import Files
from ticktrace_store.table import SCHEMA, TEXT_COLUMNS

_FOOTER_KEY = b"ticktrace"
_COUNTING = [field.name for field in SCHEMA if pa.types.is_integer(field.type)]


class Footer(NamedTuple):
    seen: Seen
    cover: Cover | None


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
        store_schema=False,  # Other readers get plain strings, not dictionaries.
    ) as writer:
        for rows in row_groups:
            writer.write_table(rows)
            count += len(rows)
            extents.append(Extent.of_rows(rows))
        footer = {"version": layout.FORMAT_VERSION, "offset": offset, "ranges": seen.bounds}
        footer["cover"] = {"first": earlier.first, **Extent.union(extents)._asdict()}
        writer.add_key_value_metadata({_FOOTER_KEY: json.dumps(footer, separators=(",", ":"))})
    return buffer.getvalue().to_pybytes(), count


def emptied(parquet: pq.ParquetFile) -> bytes:
    """A file with the same footer and no rows."""
    buffer = pa.BufferOutputStream()
    with pq.ParquetWriter(buffer, SCHEMA, store_schema=False) as writer:
        writer.add_key_value_metadata({_FOOTER_KEY: parquet.metadata.metadata[_FOOTER_KEY]})
    return bytes(buffer.getvalue())


@contextmanager
def open_file(files: Files, path: str) -> Iterator[tuple[pq.ParquetFile, Footer]]:
    with files.open(path) as file:
        try:
            parquet = pq.ParquetFile(file, read_dictionary=TEXT_COLUMNS)
            footer = json.loads((parquet.metadata.metadata or {})[_FOOTER_KEY])
        except (pa.ArrowInvalid, KeyError, ValueError) as error:
            raise BadInput(f"{files.describe(path)}: not a ticktrace data file: {error}") from None
        layout.check_version(footer, files.describe(path))
        told = footer.get("cover")
        cover = told and Cover(told["first"], Extent(told["bounds"], told["has_stepless"]))
        yield parquet, Footer(Seen(footer["ranges"]), cover)
