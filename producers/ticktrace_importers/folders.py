"""How Ascend's profilers lay out their output, and what a file's path says about it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# The folders inside the profile of one process.
_INNER_FOLDER = re.compile(
    r"framework|ascend_profiler_output|prof_.*|mindstudio_profiler_output|timeline|host|device_\d+",
    re.IGNORECASE,
)
_RANK = re.compile(r"rank[-_]?([0-9]{1,9})(?![0-9])", re.IGNORECASE)
_MINDDATA_FILE = re.compile(r"(?:minddata_.*|.*_profiling)_([0-9]{1,9})\..*", re.IGNORECASE)
_STEP_FOLDER = re.compile(r"step[-_]?([0-9]{1,9})", re.IGNORECASE)
_HOST_FOLDER = re.compile(r"(.+)_\d+_\d+_ascend_(?:ms|pt)", re.IGNORECASE)


def children(folder: Path, pattern: str) -> Iterator[Path]:
    """Yields the folder's entries whose whole name matches the pattern, in any letter case."""
    with suppress(OSError):
        for name in sorted(os.listdir(folder)):
            if re.fullmatch(pattern, name, re.IGNORECASE):
                yield folder / name


def first_child(folder: Path, pattern: str) -> Path | None:
    """Returns the folder's first entry whose whole name matches the pattern, or None."""
    return next(children(folder, pattern), None)


def parents_in_profile(path: Path) -> Iterator[Path]:
    """Yields the folders above a file, up to the one that holds a whole profile of one process."""
    for folder in Path(os.path.abspath(path)).parents:
        yield folder
        if not _INNER_FOLDER.fullmatch(folder.name):
            return


def profile_root(path: Path) -> Path:
    """Returns the folder that holds the whole profile which this file is a part of."""
    return list(parents_in_profile(path))[-1]


def rank(path: Path) -> int | None:
    """Returns the rank that a file's name or its folders give, or None.

    It depends only on where the file is, so the file is the same stream whichever path the user
    reaches it by.
    """
    match = _RANK.search(path.name) or _MINDDATA_FILE.fullmatch(path.name)
    if match:
        return int(match[1])
    profile = profile_root(path)
    info_files = list(children(profile, r"profiler_info_[0-9]{1,9}\.json"))
    if len(info_files) == 1:
        return int(info_files[0].stem.rpartition("_")[2])
    match = _RANK.search(profile.name)
    if not match and _HOST_FOLDER.fullmatch(profile.name):
        match = _RANK.search(profile.parent.name)
    return int(match[1]) if match else None


def step(path: Path) -> int | None:
    """Returns the step of an msprobe file, which is in `stepN/` or `stepN/rankM/`, or None."""
    for folder in Path(os.path.abspath(path)).parents[:2]:
        match = _STEP_FOLDER.fullmatch(folder.name)
        if match:
            return int(match[1])
    return None


def host(path: Path) -> str:
    """Returns the host that the folder of a file's profile is named after, or ""."""
    match = _HOST_FOLDER.fullmatch(profile_root(path).name)
    if match and not _RANK.fullmatch(match[1]):
        return match[1]
    return ""
