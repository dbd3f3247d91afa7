"""Requests from a dynolog or msmonitor daemon: `dyno gputrace` and `dyno nputrace`."""

import os
import socket
import struct
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import psutil

from ticktrace._shared import selectors
from ticktrace_shipper.requests import foreign_settings
from ticktrace_shipper.requests.channel import Mailbox, Request
from ticktrace_transport.stats import logger

_HEADER = struct.Struct("=Q32s")  # the payload's size, and the message's type
_BOTH_KINDS, _NO_JOB = 3, 0
_LEAD_SECONDS, _LIFETIME_NS, _MOST_BYTES = 1.0, 3600 * 10**9, 1 << 16


def parse(text: str) -> dict[str, str]:
    values = {}
    for line in text.splitlines():
        if line.count("=") == 1:
            key, value = (part.strip() for part in line.split("="))
            if "PROFILE" in key or "ACTIVITIES" in key:
                key = key.partition("_")[2].lower()
            values[key] = value
    return values


class Dyno:
    def __init__(self) -> None:
        self._clients: dict[int, _Client] = {}
        self._monitor: Any = None
        with suppress(ImportError):
            self._monitor = import_module("IPCMonitor").PyDynamicMonitorProxy()
        self._is_registered = False

    def poll(self, trainers: Sequence[Mailbox]) -> None:
        if self._monitor:  # It registers this process, whose trainers then all take part.
            self._is_registered = self._is_registered or self._monitor.init_dyno(trainers[0].rank)
            if self._is_registered and (text := self._monitor.poll_dyno()):
                _deliver(text, trainers)
            return
        for gone in self._clients.keys() - {trainer.ring.stream for trainer in trainers}:
            self._clients.pop(gone).close()
        asked: dict[str, list[Mailbox]] = {}
        for trainer in trainers:
            if trainer.ring.stream not in self._clients:
                self._clients[trainer.ring.stream] = _Client(trainer.ring.identity["pid"])
            self._clients[trainer.ring.stream].ask()
        time.sleep(0.02)  # The daemon answers within 10 ms, and the ranks should get one start.
        for trainer in trainers:
            for text in self._clients[trainer.ring.stream].answers():
                asked.setdefault(text, []).append(trainer)
        for text, chosen in asked.items():
            _deliver(text, chosen)

    def close(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()
        if self._is_registered:
            self._monitor.finalize_dyno()


def _deliver(text: str, trainers: Sequence[Mailbox]) -> None:
    values = parse(text)
    if "NPU_MONITOR_START" in values or not {"iterations", "duration_msecs"} & values.keys():
        return
    try:
        steps = _steps(values, trainers)
    except ValueError as error:
        logger.warning("dyno: %s; nothing is captured", error)
        return
    settings = foreign_settings.read_settings("dyno", values)
    settings.steps = [steps]
    request = Request(uuid.uuid4().hex, time.time_ns() + _LIFETIME_NS, settings.for_request())
    for trainer in trainers:
        if selectors.selects(settings.ranks, trainer.rank):
            trainer.post(request)


def _steps(values: dict[str, str], trainers: Sequence[Mailbox]) -> tuple[int, int]:
    """A time and a duration become steps, at the trainers' present pace."""
    first, count = (
        foreign_settings.whole_number(values, n, -1) for n in ("start_step", "iterations")
    )
    if first < 0:
        wait = foreign_settings.whole_number(values, "start_time", 0) / 1000 - time.time()
        first = max(trainer.pace.step_after(max(wait, _LEAD_SECONDS)) for trainer in trainers)
        first += -first % max(
            foreign_settings.whole_number(values, "start_iteration_roundup", 1), 1
        )
    if count < 1:
        if (milliseconds := foreign_settings.whole_number(values, "duration_msecs", 0)) < 1:
            raise ValueError(f"iterations is {count}, expected a number from 1")
        count = max(1, *(trainer.pace.steps_in(milliseconds / 1000) for trainer in trainers))
    return first, first + count - 1


class _Client:
    """Speaks for one trainer. The daemon hands a request to each process once."""

    def __init__(self, pid: int) -> None:
        self._pids, self._is_registered = [pid], False
        with suppress(psutil.Error):
            self._pids += [parent.pid for parent in psutil.Process(pid).parents()]
        self._address = _address(f"dynoconfigclient{uuid.uuid4()}")
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.bind(self._address)

    def ask(self) -> None:
        try:
            if not self._is_registered:
                self._send(b"ctxt", struct.pack("=iiq", 0, self._pids[0], _NO_JOB))
            count = len(self._pids)
            self._send(
                b"req", struct.pack(f"=iiq{count}i", _BOTH_KINDS, count, _NO_JOB, *self._pids)
            )
            self._is_registered = True
        except OSError:  # The daemon is away, and will have forgotten us.
            self._is_registered = False

    def answers(self) -> list[str]:
        texts = []
        with suppress(OSError, struct.error):
            while True:
                datagram = self._socket.recv(_MOST_BYTES)
                size, kind = _HEADER.unpack_from(datagram)
                if size and kind.rstrip(b"\0") == b"req":
                    texts.append(datagram[_HEADER.size :][:size].decode(errors="replace"))
        return texts

    def close(self) -> None:
        self._socket.close()
        if not self._address.startswith("\0"):
            with suppress(OSError):
                os.unlink(self._address)

    def _send(self, kind: bytes, payload: bytes) -> None:
        self._socket.sendto(_HEADER.pack(len(payload), kind) + payload, _address("dynolog"))


def _address(name: str) -> str:
    """The daemon's abstract names end in a NUL, which is a part of them."""
    folder = os.environ.get("KINETO_IPC_SOCKET_DIR")
    return os.path.join(folder, name) if folder else f"\0{name}\0"
