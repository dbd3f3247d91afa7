"""How Ascend's profilers lay out their output, and what a file's place says about it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_INNER = re.compile(
    r"framework|ascend_profiler_output|prof_.*|mindstudio_profiler_output|timeline|host|device_\d+",
    re.IGNORECASE,
)
_RANK = re.compile(r"rank[-_]?([0-9]{1,9})(?![0-9])", re.IGNORECASE)
_NUMBERED = re.compile(r"(?:minddata_.*|.*_profiling)_([0-9]{1,9})\..*", re.IGNORECASE)
_STEP = re.compile(r"step[-_]?([0-9]{1,9})", re.IGNORECASE)
_HOST = re.compile(r"(.+)_\d+_\d+_ascend_(?:ms|pt)", re.IGNORECASE)


def children(folder: Path, pattern: str) -> Iterator[Path]:
    """Those with such a name, in any letter case."""
    with suppress(OSError):
        names = sorted(os.listdir(folder))
        yield from (folder / name for name in names if re.fullmatch(pattern, name, re.IGNORECASE))


def child(folder: Path, pattern: str) -> Path | None:
    return next(children(folder, pattern), None)


def upwards(path: Path) -> Iterator[Path]:
    """The file's folders, up to the one that holds a whole profile of one process."""
    for folder in Path(os.path.abspath(path)).parents:
        yield folder
        if not _INNER.fullmatch(folder.name):
            return


def root(path: Path) -> Path:
    return list(upwards(path))[-1]


def rank(path: Path) -> int | None:
    """It depends on the file's place alone, so the file is the same stream however it is named."""
    top = root(path)
    if match := _RANK.search(path.name) or _NUMBERED.fullmatch(path.name):
        return int(match[1])
    if len(told := list(children(top, r"profiler_info_[0-9]{1,9}\.json"))) == 1:
        return int(told[0].stem.rpartition("_")[2])
    above = [top.parent.name] * bool(_HOST.fullmatch(top.name))
    return next((int(m[1]) for name in (top.name, *above) if (m := _RANK.search(name))), None)


def step(path: Path) -> int | None:
    """msprobe has a folder for each, with one for each rank in it."""
    found = (_STEP.fullmatch(folder.name) for folder in Path(os.path.abspath(path)).parents[:2])
    return next((int(match[1]) for match in found if match), None)


def host(path: Path) -> str:
    match = _HOST.fullmatch(root(path).name)
    return match[1] if match and not _RANK.fullmatch(match[1]) else ""
