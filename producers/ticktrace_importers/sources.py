"""Finds the files to import. A profiler writes much else beside them, and some things twice."""

import os
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ticktrace_importers import calibration, folders, msprobe
from ticktrace_importers.archives import Unpacked
from ticktrace_importers.recording import Position

# By the end of a file's path, in lower case. They have no events, or are read with another file.
_PASSED_OVER = re.compile(
    r".*(/prof_[^/]*/(.*/)?(data|sqlite|log|summary)/.*|/framework/(torch\.|cpu_).*"
    r"|/(profiler_info|profiler_metadata|communication|construct|sample|end_info|dev_start)[^/]*"
    rf"|/({calibration.START_LOG}|{calibration.START_INFO}|{calibration.INFO}|{msprobe.STACKS})"
    r"|/cpu_(op|framework)_[^/]*|/(?![^/]*pipeline)[^/]*\.csv"
    r"|\.(done|complete|log|db|npy|pt|tmp|md|html|png|pdf|xlsx|ya?ml|py|sh|pftrace))"
)
_RAW = re.compile(r"mindspore\.op_range|msprof_[0-9_]+\.json")
_MERGED = re.compile(r"trace_view\.json")
# The first has all that the second has.
_TWINS = (
    ("device_queue_profiling_{}.txt", re.compile(r"dataset_iterator_profiling_(\d+)\.txt")),
    ("pipeline_profiling_{}.json", re.compile(r"minddata_pipeline_raw_(\d+)\.csv")),
    ("{}.trace.json", re.compile(r"(.+)\.xplane\.pb")),
)


@dataclass(frozen=True)
class Source:
    path: Path
    rank: int | None  # by its place
    named: bool  # by the user, not found in a folder
    given_rank: int | None = None  # It overrides what the file and its place say.
    before: Position | None = None


def find(path: Path) -> list[Source]:
    """The file itself, or those below the folder that may have events."""
    if not path.is_dir():
        return [Source(path, folders.rank(path), named=True)]
    paths = list(_below(path))
    found = [each for each in paths if not _is_passed_over(each.relative_to(path))]
    if not found:  # A calibration alone is checked, so that the error says what is wrong with it.
        found = [p for p in paths if re.fullmatch(calibration.START_LOG, p.name, re.IGNORECASE)]
    return [Source(each, folders.rank(each), named=False) for each in found]


def find_unpacked(unpacked: Unpacked) -> list[Source]:
    """The files of an archive that may have events. The archive's own place may give their rank."""
    rank = folders.rank(unpacked.archive)
    return [
        replace(source, rank=rank) if source.rank is None else source
        for source in find(unpacked.folder)
    ]


def covered(found: list[Source], imported: Container[Path] = ()) -> dict[Path, Path]:
    """The files whose events are in another, with that. One that is imported already has won."""
    by_root: dict[Path, list[Path]] = {}
    for source in found:
        if not source.named:
            by_root.setdefault(folders.root(source.path), []).append(source.path)
    losers: dict[Path, Path] = {}
    for paths in by_root.values():
        pairs = list(_overlapping({_plain(path.name): path for path in paths}))
        losers |= {whole: part for whole, part in pairs if part in imported}
        losers |= {part: whole for whole, part in pairs if whole not in losers}
    return losers


def _overlapping(by_name: dict[str, Path]) -> Iterator[tuple[Path, Path]]:
    merged = [path for name, path in by_name.items() if _MERGED.fullmatch(name)]
    for name, path in by_name.items():
        wholes = merged * bool(_RAW.fullmatch(name))
        for whole, part in _TWINS:
            if (match := part.fullmatch(name)) and whole.format(match[1]) in by_name:
                wholes.append(by_name[whole.format(match[1])])
        yield from ((whole, path) for whole in wholes)


def _below(folder: Path) -> Iterator[Path]:
    """In order, without hidden ones. A link to a folder is followed once."""
    seen = {folder.resolve()}
    for parent, children, names in os.walk(folder, followlinks=True):
        places = {Path(parent, name).resolve(): name for name in sorted(children) if name[0] != "."}
        children[:] = [name for place, name in places.items() if place not in seen]
        seen |= places.keys()
        yield from (Path(parent, name) for name in sorted(names) if name[0] != ".")


def _plain(name: str) -> str:
    return name.lower().removesuffix(".gz")


def _is_passed_over(path: Path) -> bool:
    return bool(_PASSED_OVER.fullmatch(_plain(f"/{path}")))
