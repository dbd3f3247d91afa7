"""Finds the files to import. A profiler writes much else beside them, and some things twice."""

import os
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ticktrace_importers import calibration, flight_dump, folders, msprobe
from ticktrace_importers.archives import UnpackedArchive
from ticktrace_importers.recording import ImportPosition

# How the lower-case paths end of files that have no events, or are read along with another file.
_IGNORED_ENDINGS = (
    r"/prof_[^/]*/(.*/)?(data|sqlite|log|summary)/.*",
    r"/framework/(torch\.|cpu_).*",
    r"/(profiler_info|profiler_metadata|communication|construct|sample|end_info|dev_start)[^/]*",
    f"/{calibration.START_LOG_PATTERN}",
    f"/{calibration.START_INFO_PATTERN}",
    f"/{calibration.INFO_PATTERN}",
    f"/{msprobe.STACK_FILE_PATTERN}",
    r"/cpu_(op|framework)_[^/]*",
    r"/(?![^/]*pipeline)[^/]*\.csv",
    r"\.(done|complete|log|db|npy|pt|tmp|md|html|png|pdf|xlsx|ya?ml|py|sh|pftrace)",
)
_IGNORED_PATH = re.compile(f".*({'|'.join(_IGNORED_ENDINGS)})")

# A file's name, and a template for the name of another file that has all of its events.
_SUPERSEDED_BY = (
    (re.compile(r"mindspore\.op_range|msprof_[0-9_]+\.json"), "trace_view.json"),
    (re.compile(r"dataset_iterator_profiling_(\d+)\.txt"), "device_queue_profiling_{}.txt"),
    (re.compile(r"minddata_pipeline_raw_(\d+)\.csv"), "pipeline_profiling_{}.json"),
    (re.compile(r"(.+)\.xplane\.pb"), "{}.trace.json"),
)
_PICKLE_SUFFIXES = ("", ".pkl", ".pickle")


@dataclass(frozen=True)
class SourceFile:
    """A file to import."""

    path: Path
    rank: int | None  # the rank that its path suggests
    is_named_by_user: bool  # whether the user named the file itself, and not a folder above it
    rank_override: int | None = None  # the user's choice, which overrides the file and its path
    resume_from: ImportPosition | None = None  # where an earlier import of it stopped


def find(path: Path) -> list[SourceFile]:
    """Returns the file itself, or for a folder the files below it that may have events."""
    if not path.is_dir():
        return [SourceFile(path, folders.rank(path), is_named_by_user=True)]
    all_files = list(_walk(path))
    candidates = [file for file in all_files if not _is_ignored(file.relative_to(path))]
    if not candidates:  # A lone calibration is tried, so that the error says what is wrong with it.
        start_log = re.compile(calibration.START_LOG_PATTERN, re.IGNORECASE)
        candidates = [file for file in all_files if start_log.fullmatch(file.name)]
    return [SourceFile(file, folders.rank(file), is_named_by_user=False) for file in candidates]


def find_unpacked(unpacked: UnpackedArchive) -> list[SourceFile]:
    """Returns an archive's files that may have events. The archive's path may give their rank."""
    archive_rank = folders.rank(unpacked.archive)
    return [
        replace(source, rank=archive_rank) if source.rank is None else source
        for source in find(unpacked.folder)
    ]


def find_duplicates(sources: list[SourceFile], imported: Container[Path] = ()) -> dict[Path, Path]:
    """Maps each file that would repeat events to the file of the same profile that has them.

    The more complete file is preferred, unless the other is in `imported` already. A file that the
    user has named is never left out.
    """
    paths_by_profile: dict[Path, list[Path]] = {}
    for source in sources:
        if not source.is_named_by_user:
            paths_by_profile.setdefault(folders.profile_root(source.path), []).append(source.path)
    duplicates: dict[Path, Path] = {}
    for paths in paths_by_profile.values():
        pairs = list(_overlapping_pairs(paths))
        duplicates |= {whole: part for whole, part in pairs if part in imported}
        duplicates |= {part: whole for whole, part in pairs if whole not in duplicates}
    return duplicates


def _overlapping_pairs(paths: list[Path]) -> Iterator[tuple[Path, Path]]:
    """Yields `(whole, part)` for each two files of which the first has all that the second has."""
    paths_by_name = {_normalized(path.name): path for path in paths}
    for name, part in paths_by_name.items():
        for pattern, template in _SUPERSEDED_BY:
            match = pattern.fullmatch(name)
            if not match:
                continue
            whole = paths_by_name.get(template.format(*match.groups()))
            if whole:
                yield whole, part
        if name.endswith(".json"):  # Of a Flight Recorder dump, only the pickle has the frames.
            for suffix in _PICKLE_SUFFIXES:
                whole = paths_by_name.get(name.removesuffix(".json") + suffix)
                if whole and flight_dump.are_pickle_and_json(whole, part):
                    yield whole, part


def _walk(folder: Path) -> Iterator[Path]:
    """Yields the files below a folder in order, but no hidden ones. A link is followed once."""
    visited = {folder.resolve()}
    for parent, subfolders, file_names in os.walk(folder, followlinks=True):
        names_by_target = {Path(parent, name).resolve(): name for name in _visible(subfolders)}
        subfolders[:] = [name for target, name in names_by_target.items() if target not in visited]
        visited |= names_by_target.keys()
        for name in _visible(file_names):
            yield Path(parent, name)


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _normalized(name: str) -> str:
    return name.lower().removesuffix(".gz")


def _is_ignored(relative_path: Path) -> bool:
    return bool(_IGNORED_PATH.fullmatch(_normalized(f"/{relative_path}")))
