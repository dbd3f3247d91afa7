"""Requests from a watched profiler_config.json, as MindSpore's dynamic profiler takes them."""

import hashlib
import json
import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ticktrace._shared import selectors
from ticktrace._shared.capture_settings import CaptureSettings
from ticktrace_shipper.requests import foreign_settings
from ticktrace_shipper.requests.channel import PendingRequest, RequestChannel
from ticktrace_transport.stats import logger

FILE_NAME = "profiler_config.json"
_MAX_FILE_BYTES = 1 << 20
_REQUEST_LIFETIME_NS = 86_400 * 10**9
_UNSET_STEP = -1
_TEMPLATE_SETTINGS = (
    "profiler_level",
    "activities",
    "record_shapes",
    "with_stack",
    "profile_memory",
)


class ConfigFileSource:
    """Turns each new version of the file into one request. It leaves a template if none exists."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._version: tuple[int, ...] = ()  # the file's time, size and inode
        self._request: PendingRequest | None = None
        self._ranks: selectors.Ranges = []
        self._considered_streams: set[int] = set()  # for this request
        self._write_template()

    def poll(self, trainers: Sequence[RequestChannel]) -> None:
        """Posts the file's request to each selected trainer that has not had it yet."""
        self._read_if_changed()
        self._considered_streams &= {trainer.ring.stream_id for trainer in trainers}
        if not self._request:
            return
        for trainer in trainers:
            if trainer.ring.stream_id in self._considered_streams:
                continue
            self._considered_streams.add(trainer.ring.stream_id)
            if selectors.selects(self._ranks, trainer.rank) and self._claim(self._request, trainer):
                trainer.post(self._request)

    def _write_template(self) -> None:
        defaults = CaptureSettings()
        template = {"start_step": _UNSET_STEP, "stop_step": _UNSET_STEP}
        template |= {name: getattr(defaults, name) for name in _TEMPLATE_SETTINGS}
        with suppress(OSError):  # It is there already, or the folder is read-only.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("x") as file:
                json.dump(template, file, indent=2)

    def _read_if_changed(self) -> None:
        try:
            info = self._path.stat()
            version = (info.st_mtime_ns, info.st_size, info.st_ino)
            if version == self._version:
                return
            self._version = version
            self._request = None
            self._considered_streams = set()
            if not stat.S_ISREG(info.st_mode) or info.st_size > _MAX_FILE_BYTES:
                raise ValueError(f"it is not a file of at most {_MAX_FILE_BYTES:,} bytes")
            self._parse(self._path.read_bytes(), written_ns=info.st_mtime_ns)
        except FileNotFoundError:
            self._version = ()
            self._request = None
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            logger.warning("%s: %s: %s; nothing is captured", self._path, place, error.msg)
        except (OSError, ValueError, RecursionError) as error:
            logger.warning("%s: %s; nothing is captured", self._path, error)

    def _parse(self, content: bytes, written_ns: int) -> None:
        """Sets the request and its ranks, unless the file names no steps. Raises ValueError."""
        values = json.loads(content)
        if not isinstance(values, dict):
            raise ValueError("it is not a JSON object")
        start = foreign_settings.whole_number(values, "start_step", default=_UNSET_STEP)
        stop = foreign_settings.whole_number(values, "stop_step", default=_UNSET_STEP)
        if start == stop == _UNSET_STEP:
            return
        if not 0 <= start <= stop:
            raise ValueError(
                f"start_step is {start} and stop_step {stop}, expected 0 <= start <= stop"
            )
        settings = foreign_settings.read_settings(str(self._path), values)
        settings.steps = [(start, stop)]
        self._ranks = settings.ranks
        # Every host that sees this version of the file gives it the same id.
        self._request = PendingRequest(
            id=_digest(b"%d %s" % (written_ns, content)),
            expires_ns=written_ns + _REQUEST_LIFETIME_NS,
            settings=settings.to_request_values(),
        )

    def _claim(self, request: PendingRequest, trainer: RequestChannel) -> bool:
        """Creates a marker file for this request and rank, and returns whether it is the first.

        A rank that starts again, perhaps on another host, must not capture again. The marker goes
        beside the watched file, or beside the ring if that folder cannot be written.
        """
        key = f"{request.id} {trainer.rank} {trainer.ring.identity['job']}"
        name = "used-" + _digest(key.encode(errors="replace"))
        marker_folder = self._path.with_name(".ticktrace")
        with suppress(OSError):
            marker_folder.mkdir(exist_ok=True)
        for marker in (marker_folder / name, trainer.ring.path.with_name(f"shipper.{name}")):
            try:
                os.close(os.open(marker, os.O_CREAT | os.O_EXCL, 0o644))
            except FileExistsError:
                return False
            except OSError:
                continue
            return True
        return False


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
