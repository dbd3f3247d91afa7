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
from ticktrace_shipper.requests.channel import Mailbox, Request
from ticktrace_transport.stats import logger

NAME = "profiler_config.json"
_MOST_BYTES, _LIFETIME_NS = 1 << 20, 86_400 * 10**9
_IN_TEMPLATE = ("profiler_level", "activities", "record_shapes", "with_stack", "profile_memory")


class ConfigFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / NAME
        self._version: tuple[int, ...] = ()
        self._request: Request | None = None
        self._ranks: selectors.Ranges = []
        self._considered: set[int] = set()
        template = {name: getattr(CaptureSettings(), name) for name in _IN_TEMPLATE}
        with suppress(OSError):  # It is there already, or the folder is read-only.
            folder.mkdir(parents=True, exist_ok=True)
            with self._path.open("x") as file:
                json.dump({"start_step": -1, "stop_step": -1, **template}, file, indent=2)

    def poll(self, trainers: Sequence[Mailbox]) -> None:
        self._read_if_changed()
        self._considered &= {trainer.ring.stream for trainer in trainers}
        for trainer in trainers:
            if self._request and trainer.ring.stream not in self._considered:
                self._considered.add(trainer.ring.stream)
                if selectors.selects(self._ranks, trainer.rank) and self._claim(trainer):
                    trainer.post(self._request)

    def _read_if_changed(self) -> None:
        try:
            found = self._path.stat()
            version = found.st_mtime_ns, found.st_size, found.st_ino
            if version != self._version:
                self._version, self._request, self._considered = version, None, set()
                if not stat.S_ISREG(found.st_mode) or found.st_size > _MOST_BYTES:
                    raise ValueError(f"it is not a file of at most {_MOST_BYTES:,} bytes")
                self._parse(self._path.read_bytes(), found.st_mtime_ns)
        except FileNotFoundError:
            self._version, self._request = (), None
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            logger.warning("%s: %s: %s; nothing is captured", self._path, where, error.msg)
        except (OSError, ValueError, RecursionError) as error:
            logger.warning("%s: %s; nothing is captured", self._path, error)

    def _parse(self, content: bytes, written_ns: int) -> None:
        values = json.loads(content)
        if not isinstance(values, dict):
            raise ValueError("it is not a JSON object")
        start, stop = (
            foreign_settings.whole_number(values, n, -1) for n in ("start_step", "stop_step")
        )
        if (start, stop) == (-1, -1):
            return
        if not 0 <= start <= stop:
            raise ValueError(
                f"start_step is {start} and stop_step {stop}, expected 0 <= start <= stop"
            )
        settings = foreign_settings.read_settings(str(self._path), values)
        settings.steps, self._ranks = [(start, stop)], settings.ranks
        name = hashlib.sha256(b"%d %s" % (written_ns, content)).hexdigest()[:32]
        self._request = Request(name, written_ns + _LIFETIME_NS, settings.for_request())

    def _claim(self, trainer: Mailbox) -> bool:
        """A rank that starts again, perhaps on another host, must not capture again."""
        assert self._request
        key = f"{self._request.id} {trainer.rank} {trainer.ring.identity['job']}"
        name = "used-" + hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32]
        beside = self._path.with_name(".ticktrace")
        with suppress(OSError):
            beside.mkdir(exist_ok=True)
        for claim in (beside / name, trainer.ring.path.with_name(f"shipper.{name}")):
            try:
                os.close(os.open(claim, os.O_CREAT | os.O_EXCL, 0o644))
                return True
            except FileExistsError:
                break
            except OSError:
                continue
        return False
