"""How a host's counter and its monotonic clock relate to the wall clock, from msprof's files."""

import configparser
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

from ticktrace_importers import files, folders, json_stream
from ticktrace_importers.values import BadValue, field, located, to_float
from ticktrace_schemas.errors import BadInput

START_LOG, START_INFO, INFO = (
    rf"{name}(\.\d+)?(\.gz)?" for name in (r"host_start\.log", "start_info", r"info\.json")
)
_DEFAULT_MHZ, _LARGEST = 100, 1 << 20
_BEFORE_NS, _AFTER_NS = 3600 * 10**9, 90 * 86_400 * 10**9


def is_start_log(head: str) -> bool:
    return bool(re.match(r"\[\s*(host|device\d+)\s*\]", head, re.IGNORECASE))


def anchor_for(path: Path) -> dict[str, int]:
    """Of the counter in this file, as a row of ANCHOR."""
    start_log = next((log for f in _near(path) if (log := folders.child(f, START_LOG))), None)
    if not start_log:
        raise BadInput(
            f"{path}: its times are counter values, and there is no host/host_start.log or"
            f" PROF_*/host/host_start.log in {folders.root(path)} to convert them with"
        )
    try:
        return anchor(start_log)
    except BadInput as error:
        raise BadInput(f"{path}: its calibration is unusable: {error}") from None


def anchor(start_log: Path) -> dict[str, int]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        lines = files.text(start_log, _LARGEST).splitlines()
        parser.read_file(map(str.strip, lines), start_log.name)
    except configparser.Error as error:
        raise BadInput(f"{start_log}: {' '.join(error.message.split())[:200]}") from None
    if not (section := next((s for s in parser.sections() if s.strip().lower() == "host"), None)):
        raise BadInput(f"{start_log}: it has no [Host] section, and so no cntvct")
    with located(start_log):
        monotonic_ns = _positive(dict(parser[section]), "clock_monotonic_raw", 1 << 62)
        tick = _positive(dict(parser[section]), "cntvct", 1 << 64)
    wall_ns, then_ns = _start(_beside(start_log, START_INFO, "start_info"))
    rate = 1000 / _megahertz(_beside(start_log, INFO, "info.json"))
    return {
        **{"tick": tick, "monotonic_ns": monotonic_ns + wall_ns - then_ns},
        **{"rate_ns": rate.numerator, "rate_ticks": rate.denominator},
    }


def origin_ns(path: Path, ns: int) -> int:
    """What takes this time of the file to the wall clock, if it is on the monotonic one."""
    for folder in _near(path):
        if start_info := folders.child(folder, START_INFO):
            with suppress(BadInput):  # A timeline is whole without it.
                wall_ns, monotonic_ns = _start(start_info)
                return (wall_ns - monotonic_ns) * (-_BEFORE_NS < ns - monotonic_ns < _AFTER_NS)
    return 0


def _near(path: Path) -> Iterator[Path]:
    for folder in folders.upwards(path):
        for holder in (folder, *folders.children(folder, "prof_.*")):
            yield from folders.children(holder, "host")
            yield holder


def _beside(start_log: Path, pattern: str, name: str) -> Path:
    if not (found := folders.child(start_log.parent, pattern)):
        raise BadInput(f"{start_log.with_name(name)} is missing")
    return found


def _start(path: Path) -> tuple[int, int]:
    """One moment, on the wall clock and on the monotonic one."""
    about = json_stream.load(path)
    with located(path):
        wall_us = _positive(about, "collectionTimeBegin", 1 << 52)
        return wall_us * 1000, _positive(about, "clockMonotonicRaw", 1 << 62)


def _megahertz(path: Path) -> Fraction:
    cpus = field(json_stream.load(path), "CPU")
    given = field(cpus[0], "Frequency") if type(cpus) is list and cpus else None
    if given is None or not str(given).strip():
        return Fraction(_DEFAULT_MHZ)
    with located(path):
        if not 1e-3 <= (to_float(given) or 0) <= 1e6:
            raise BadValue("Frequency", given, "the counter's frequency in MHz, above zero")
    return round(Fraction(Decimal(given)), 12)  # A rate has 64 bits above and below.


def _positive(about: dict[str, Any], name: str, limit: int) -> int:
    text = str(given := field(about, name)).strip().strip('"')
    if not (text.isascii() and text.isdigit() and len(text) <= 20 and 0 < int(text) < limit):
        raise BadValue(name, given, "a whole number above zero")
    return int(text)
