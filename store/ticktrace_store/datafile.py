"""Writes and opens the store's data files. A footer lists all that its partition has stored."""

import io
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from ticktrace_schemas.rows import COLLECTIVE_COLUMNS
from ticktrace_schemas.seen import SeenEvents
from ticktrace_store import extent, layout
from ticktrace_store.extent import Cover, Extent
from ticktrace_store.files import DamagedFile, StoreFiles
from ticktrace_store.table import SCHEMA, TEXT_COLUMNS

_FOOTER_KEY = b"ticktrace"
_MARKS_EXPIRY_KEY = b"ticktrace.marks_expiry"
# Parquet checks its pages, and not its footer. Arrow aborts the process on some faults in that.
_CHECKSUM_KEY = b"ticktrace.footer_checksum"
_CHECKSUM_PLACEHOLDER = b"crc32:--------"  # in the footer while its checksum is computed
_MAX_DICTIONARY_BYTES = 64 << 20  # Past it, every row would repeat its group's members.
_UNREADABLE = (pa.ArrowException, msgspec.DecodeError, OSError, ValueError, LookupError, TypeError)
_LENGTH_BYTES = 4
_TRAILER_BYTES = 8  # A file ends with its footer's length and Parquet's magic number.


@dataclass
class Merge:
    """What compaction notes of the commits that it puts into one file. Their rows stay in order."""

    rows: list[int]  # how many each commit has
    first_written_seconds: float  # in Unix time, by the store's clock
    last_written_seconds: float
    stepless_groups: list[int]  # the row groups that `Extent.has_stepless` is true of


@dataclass
class Footer:
    """What a data file's footer says about the file and those before it."""

    seen: SeenEvents  # all that the partition has stored, up to and including this file
    offset: int  # the log's first that was not read yet, or 0
    # Each ends where the next begins, and the last with this file. Older releases have none.
    covers: list[Cover]
    merge: Merge | None = None
    # Whether the release that wrote it leaves a mark behind the files that it expires.
    marks_expiry: bool = True


def encode(row_groups: Iterable[pa.Table], footer: Footer, schema: pa.Schema) -> tuple[bytes, int]:
    """Encodes a data file, and returns it with its number of rows.

    The footer is read after the last row group, so making the row groups may add to it. Its last
    cover is widened to include them.
    """
    *earlier_covers, own_cover = footer.covers
    buffer = pa.BufferOutputStream()
    row_count = 0
    extents = [own_cover.extent]
    integers = _column_paths(schema, pa.types.is_integer)
    with pq.ParquetWriter(
        buffer,
        schema,
        compression="zstd",
        use_dictionary=_column_paths(schema, pa.types.is_dictionary),
        dictionary_pagesize_limit=_MAX_DICTIONARY_BYTES,
        column_encoding=dict.fromkeys(integers, "DELTA_BINARY_PACKED"),
        # Many columns of the steps are all zeros, which a reader can then skip.
        write_statistics=extent.COLUMNS if schema is SCHEMA else integers,
        write_batch_size=8192,
        write_page_checksum=True,
        store_schema=False,  # Other readers get plain strings, not dictionaries.
    ) as writer:
        for rows in row_groups:
            writer.write_table(rows)
            row_count += len(rows)
            extents.append(Extent.of_rows(rows))
        covers = [*earlier_covers, Cover(own_cover.first, Extent.union(extents))]
        writer.add_key_value_metadata(
            {
                _FOOTER_KEY: _encode_footer(replace(footer, covers=covers)),
                _MARKS_EXPIRY_KEY: "1",
                _CHECKSUM_KEY: _CHECKSUM_PLACEHOLDER,
            }
        )
    return _with_checksum(buffer.getvalue().to_pybytes()), row_count


def _column_paths(schema: pa.Schema, has_type: Callable[[pa.DataType], bool]) -> list[str]:
    """Parquet's names for the columns of some types, also inside a list of structs."""
    paths = []
    for field in schema:
        if pa.types.is_list(field.type):
            items = (item for item in field.type.value_type if has_type(item.type))
            paths += [f"{field.name}.list.element.{item.name}" for item in items]
        elif has_type(field.type):
            paths.append(field.name)
    return paths


def _encode_footer(footer: Footer) -> bytes:
    covers = [{"first": cover.first, **cover.extent._asdict()} for cover in footer.covers]
    content = {
        "version": layout.FORMAT_VERSION,
        "offset": footer.offset,
        "ranges": footer.seen.bounds,
        "cover": covers[-1],
        "earlier_covers": covers[:-1],
    }
    return msgspec.json.encode(content | {"merge": footer.merge} if footer.merge else content)


def _with_checksum(data: bytes) -> bytes:
    """Replaces the placeholder in a file's footer with the footer's checksum."""
    start = data.rindex(_CHECKSUM_PLACEHOLDER)
    before = memoryview(data)[:start]
    after = data[start + len(_CHECKSUM_PLACEHOLDER) :]
    return b"".join([before, _checksum(_read_parquet_footer(io.BytesIO(data))), after])


def _checksum(footer_with_placeholder: bytes) -> bytes:
    return b"crc32:%08x" % zlib.crc32(footer_with_placeholder)


def _read_parquet_footer(file: IO[bytes]) -> bytes:
    """Reads the bytes of Parquet's whole footer, of which ours is one value."""
    file.seek(-_TRAILER_BYTES, os.SEEK_END)
    size = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    file.seek(-_TRAILER_BYTES - size, os.SEEK_END)
    return file.read(size)


@contextmanager
def open_file(files: StoreFiles, path: str) -> Iterator[tuple[pq.ParquetFile, Footer]]:
    """Opens a data file and checks its footer. Raises DamagedFile, also for the block's reads."""
    with files.open(path) as file:
        try:
            parquet_metadata = pq.read_metadata(file)
            columns = extent.columns_of(parquet_metadata)
            texts = [each.path for each in columns if each.name in TEXT_COLUMNS]
            parquet = pq.ParquetFile(
                file,
                metadata=parquet_metadata,
                read_dictionary=texts,
                page_checksum_verification=True,
            )
            metadata = parquet_metadata.metadata or {}
            stored_checksum = metadata.get(_CHECKSUM_KEY)
            if stored_checksum:
                _check_checksum(file, stored_checksum)
            else:
                _check_columns(parquet.schema_arrow)
            yield parquet, _decode_footer(metadata, files.describe(path))
        except _UNREADABLE as error:
            if _is_transient(error):
                raise
            raise DamagedFile(files, path, f"not a ticktrace data file: {error}") from None


def _check_checksum(file: IO[bytes], stored_checksum: bytes) -> None:
    if (
        _checksum(_read_parquet_footer(file).replace(stored_checksum, _CHECKSUM_PLACEHOLDER))
        != stored_checksum
    ):
        raise ValueError("its footer has the wrong checksum")


def _check_columns(schema: pa.Schema) -> None:
    """Checks that a file whose footer has no checksum has the columns that readers count on."""
    fields = (field for field in SCHEMA if field.name not in COLLECTIVE_COLUMNS)
    if any(schema.field(field.name).type != field.type for field in fields):
        raise ValueError("a column has another type")


def _decode_footer(metadata: dict[bytes, bytes], location: str) -> Footer:
    content = msgspec.json.decode(metadata[_FOOTER_KEY])
    layout.check_version(content, location)
    covers = [*content.get("earlier_covers", []), content.get("cover")]
    return Footer(
        SeenEvents(content["ranges"]),
        content["offset"],
        [_decode_cover(cover) for cover in covers if cover],
        msgspec.convert(content.get("merge"), Merge | None),
        marks_expiry=_MARKS_EXPIRY_KEY in metadata,
    )


def _decode_cover(content: dict[str, Any]) -> Cover:
    return Cover(content["first"], Extent(content["bounds"], content["has_stepless"]))


def row_group_extents(parquet: pq.ParquetFile, footer: Footer) -> list[Extent]:
    """Returns the extent of each of a file's row groups."""
    metadata = parquet.metadata
    names = extent.columns_of(metadata).names
    column_indexes = {name: names.index(name) for name in extent.COLUMNS}
    extents = [
        Extent.of_row_group(metadata.row_group(group), column_indexes)
        for group in range(metadata.num_row_groups)
    ]
    for group in footer.merge.stepless_groups if footer.merge else []:
        extents[group] = extents[group]._replace(has_stepless=True)
    return extents


def _is_transient(error: Exception) -> bool:
    """Whether an error comes from the store or the machine, and not from the file's content.

    Arrow reports what it cannot decode as a plain OSError without an errno.
    """
    if isinstance(error, OSError):
        return type(error) is not OSError or error.errno is not None
    return isinstance(error, MemoryError)
