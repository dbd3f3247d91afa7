"""How a host's counter and its monotonic clock relate to the wall clock, from msprof's files.

`host_start.log` has one moment on the counter and on the monotonic clock, `start_info` has one on
the monotonic clock and on the wall clock, and `info.json` has the counter's frequency.
"""

import configparser
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

from ticktrace_importers import files, folders, json_stream
from ticktrace_importers.values import BadValue, errors_at, get_field, to_float
from ticktrace_schemas.errors import BadInput

START_LOG_PATTERN = r"host_start\.log(\.\d+)?(\.gz)?"
START_INFO_PATTERN = r"start_info(\.\d+)?(\.gz)?"
INFO_PATTERN = r"info\.json(\.\d+)?(\.gz)?"

_DEFAULT_MHZ = 100
_MIN_MHZ = 1e-3
_MAX_MHZ = 1e6
_MHZ_DECIMALS = 12  # With more, a rate's numerator or denominator may not fit in 64 bits.
_MAX_START_LOG_BYTES = 1 << 20
_MAX_ERROR_CHARACTERS = 200
_MAX_DIGITS = 20
# A time this close to the profile's start on the monotonic clock is taken to be on that clock.
_MAX_BEFORE_START_NS = 3600 * 10**9
_MAX_AFTER_START_NS = 90 * 86_400 * 10**9


def is_start_log(head: str) -> bool:
    """Whether a file that begins with this text is a host's or a device's start log."""
    return bool(re.match(r"\[\s*(host|device\d+)\s*\]", head, re.IGNORECASE))


def find_anchor(path: Path) -> dict[str, int]:
    """Finds the calibration for a file of counter values, and returns it as a row of ANCHOR."""
    for folder in _candidate_folders(path):
        start_log = folders.first_child(folder, START_LOG_PATTERN)
        if start_log:
            try:
                return read_anchor(start_log)
            except BadInput as error:
                raise BadInput(f"{path}: its calibration is unusable: {error}") from None
    raise BadInput(
        f"{path}: its times are counter values, and there is no host/host_start.log or"
        f" PROF_*/host/host_start.log in {folders.profile_root(path)} to convert them with"
    )


def read_anchor(start_log: Path) -> dict[str, int]:
    """Reads a start log and the files beside it as a row of ANCHOR. Raises BadInput."""
    section = _read_host_section(start_log)
    with errors_at(start_log):
        monotonic_ns = _get_positive(section, "clock_monotonic_raw", limit=1 << 62)
        tick = _get_positive(section, "cntvct", limit=1 << 64)
    start_info = _required_sibling(start_log, START_INFO_PATTERN, "start_info")
    start_wall_ns, start_monotonic_ns = _read_start_time(start_info)
    info = _required_sibling(start_log, INFO_PATTERN, "info.json")
    ns_per_tick = 1000 / _read_megahertz(info)
    return {
        "tick": tick,
        "monotonic_ns": monotonic_ns + start_wall_ns - start_monotonic_ns,
        "rate_ns": ns_per_tick.numerator,
        "rate_ticks": ns_per_tick.denominator,
    }


def origin_ns(path: Path, sample_ns: int) -> int:
    """Returns what to add to a file's times to put them on the wall clock.

    It is 0 unless `sample_ns`, which is one of those times, seems to be on the monotonic clock.
    """
    for folder in _candidate_folders(path):
        start_info = folders.first_child(folder, START_INFO_PATTERN)
        if not start_info:
            continue
        with suppress(BadInput):  # A timeline is still of use without its origin.
            wall_ns, monotonic_ns = _read_start_time(start_info)
            is_monotonic = -_MAX_BEFORE_START_NS < sample_ns - monotonic_ns < _MAX_AFTER_START_NS
            return wall_ns - monotonic_ns if is_monotonic else 0
    return 0


def _candidate_folders(path: Path) -> Iterator[Path]:
    """Yields the folders that may hold a file's calibration, the nearest first."""
    for parent in folders.parents_in_profile(path):
        for folder in (parent, *folders.children(parent, "prof_.*")):
            yield from folders.children(folder, "host")
            yield folder


def _required_sibling(start_log: Path, pattern: str, usual_name: str) -> Path:
    sibling = folders.first_child(start_log.parent, pattern)
    if not sibling:
        raise BadInput(f"{start_log.with_name(usual_name)} is missing")
    return sibling


def _read_host_section(start_log: Path) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    lines = files.read_text(start_log, _MAX_START_LOG_BYTES).splitlines()
    try:
        parser.read_file(map(str.strip, lines), start_log.name)
    except configparser.Error as error:
        message = " ".join(error.message.split())
        raise BadInput(f"{start_log}: {message[:_MAX_ERROR_CHARACTERS]}") from None
    for name in parser.sections():
        if name.strip().lower() == "host":
            return dict(parser[name])
    raise BadInput(f"{start_log}: it has no [Host] section, and so no cntvct")


def _read_start_time(start_info: Path) -> tuple[int, int]:
    """Returns the profile's start in nanoseconds, on the wall clock and on the monotonic one."""
    fields = json_stream.load(start_info)
    with errors_at(start_info):
        wall_us = _get_positive(fields, "collectionTimeBegin", limit=1 << 52)
        monotonic_ns = _get_positive(fields, "clockMonotonicRaw", limit=1 << 62)
    return wall_us * 1000, monotonic_ns


def _read_megahertz(info: Path) -> Fraction:
    cpus = get_field(json_stream.load(info), "CPU")
    frequency = get_field(cpus[0], "Frequency") if type(cpus) is list and cpus else None
    if frequency is None or not str(frequency).strip():
        return Fraction(_DEFAULT_MHZ)
    with errors_at(info):
        if not _MIN_MHZ <= (to_float(frequency) or 0) <= _MAX_MHZ:
            raise BadValue("Frequency", frequency, "the counter's frequency in MHz, above zero")
    return round(Fraction(Decimal(frequency)), _MHZ_DECIMALS)


def _get_positive(fields: dict[str, Any], name: str, limit: int) -> int:
    """Looks up a whole number above zero and below `limit`, which may be in quotes."""
    value = get_field(fields, name)
    text = str(value).strip().strip('"')
    is_number = text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS
    if not is_number or not 0 < int(text) < limit:
        raise BadValue(name, value, "a whole number above zero")
    return int(text)
