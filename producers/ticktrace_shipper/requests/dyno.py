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
from ticktrace_shipper.requests.channel import PendingRequest, RequestChannel
from ticktrace_shipper.requests.foreign_settings import read_settings, whole_number
from ticktrace_transport.stats import logger

_HEADER = struct.Struct("=Q32s")  # the payload's size, and the message's type
_CONTEXT = struct.Struct("=iiq")  # the device, the pid and the job's id
_EVENTS_AND_ACTIVITIES = 3  # the kinds of configuration that are asked for, as bits
_NO_JOB_ID = 0
_MAX_DATAGRAM_BYTES = 1 << 16
_ANSWER_SECONDS = 0.02  # The daemon answers within 10 ms.
_MIN_LEAD_SECONDS = 1.0
_REQUEST_LIFETIME_NS = 3600 * 10**9


def parse(text: str) -> dict[str, str]:
    """Parses a request's `KEY=value` lines. A key such as `PROFILE_START_TIME` is `start_time`."""
    values = {}
    for line in text.splitlines():
        if line.count("=") != 1:
            continue
        key, _, value = line.partition("=")
        key = key.strip()
        if "PROFILE" in key or "ACTIVITIES" in key:
            key = key.partition("_")[2].lower()
        values[key] = value.strip()
    return values


class DynoSource:
    """Asks the daemon for requests: through msmonitor's module if it is installed, or by socket."""

    def __init__(self) -> None:
        self._clients: dict[int, _DynologClient] = {}  # by stream id
        self._msmonitor: Any = None
        with suppress(ImportError):
            self._msmonitor = import_module("IPCMonitor").PyDynamicMonitorProxy()
        self._is_msmonitor_registered = False

    def poll(self, trainers: Sequence[RequestChannel]) -> None:
        """Posts the daemon's new requests to the trainers that they are for."""
        if self._msmonitor:
            self._poll_msmonitor(trainers)
        else:
            self._poll_sockets(trainers)

    def close(self) -> None:
        """Closes the sockets, and signs off from msmonitor."""
        while self._clients:
            _, client = self._clients.popitem()
            client.close()
        if self._is_msmonitor_registered:
            self._msmonitor.finalize_dyno()

    def _poll_msmonitor(self, trainers: Sequence[RequestChannel]) -> None:
        # Its module registers this process, whose trainers then all take part.
        if not self._is_msmonitor_registered:
            self._is_msmonitor_registered = self._msmonitor.init_dyno(trainers[0].rank)
        if self._is_msmonitor_registered:
            text = self._msmonitor.poll_dyno()
            if text:
                _post_request(text, trainers)

    def _poll_sockets(self, trainers: Sequence[RequestChannel]) -> None:
        for ended_stream in self._clients.keys() - {trainer.ring.stream_id for trainer in trainers}:
            self._clients.pop(ended_stream).close()
        for trainer in trainers:
            if trainer.ring.stream_id not in self._clients:
                self._clients[trainer.ring.stream_id] = _DynologClient(trainer.ring.identity["pid"])
            self._clients[trainer.ring.stream_id].ask()
        # All the answers are read together, so that the ranks get the same first step.
        time.sleep(_ANSWER_SECONDS)
        trainers_by_text: dict[str, list[RequestChannel]] = {}
        for trainer in trainers:
            for text in self._clients[trainer.ring.stream_id].answers():
                trainers_by_text.setdefault(text, []).append(trainer)
        for text, addressees in trainers_by_text.items():
            _post_request(text, addressees)


def _post_request(text: str, trainers: Sequence[RequestChannel]) -> None:
    """Posts the daemon's text to the ranks that it selects, if it asks for a trace."""
    values = parse(text)
    has_length = "iterations" in values or "duration_msecs" in values
    if "NPU_MONITOR_START" in values or not has_length:
        return
    try:
        first_step = _first_step(values, trainers)
        step_count = _step_count(values, trainers)
    except ValueError as error:
        logger.warning("dyno: %s; nothing is captured", error)
        return
    settings = read_settings("dyno", values)
    settings.steps = [(first_step, first_step + step_count - 1)]
    request = PendingRequest(
        id=uuid.uuid4().hex,
        expires_ns=time.time_ns() + _REQUEST_LIFETIME_NS,
        settings=settings.to_request_values(),
    )
    for trainer in trainers:
        if selectors.selects(settings.ranks, trainer.rank):
            trainer.post(request)


def _first_step(values: dict[str, str], trainers: Sequence[RequestChannel]) -> int:
    """Returns the step that is named, or else the one at the start time, at the present pace."""
    step = whole_number(values, "start_step", default=-1)
    if step >= 0:
        return step
    start_time_ms = whole_number(values, "start_time", default=0)
    lead_seconds = max(start_time_ms / 1000 - time.time(), _MIN_LEAD_SECONDS)
    step = max(trainer.pace.step_after(lead_seconds) for trainer in trainers)
    multiple = max(whole_number(values, "start_iteration_roundup", default=1), 1)
    steps_to_next_multiple = -step % multiple
    return step + steps_to_next_multiple


def _step_count(values: dict[str, str], trainers: Sequence[RequestChannel]) -> int:
    """Returns the count that is named, or else the steps in the duration, at the present pace."""
    count = whole_number(values, "iterations", default=-1)
    if count >= 1:
        return count
    duration_ms = whole_number(values, "duration_msecs", default=0)
    if duration_ms < 1:
        raise ValueError(f"iterations is {count}, expected a number from 1")
    return max(1, *(trainer.pace.steps_in(duration_ms / 1000) for trainer in trainers))


class _DynologClient:
    """Speaks to the daemon for one trainer. The daemon hands a request to each process once."""

    def __init__(self, pid: int) -> None:
        self._pids = [pid]  # with its ancestors, since a request may name any of them
        with suppress(psutil.Error):
            self._pids += [parent.pid for parent in psutil.Process(pid).parents()]
        self._is_registered = False
        self._address = _socket_address(f"dynoconfigclient{uuid.uuid4()}")
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.bind(self._address)

    def ask(self) -> None:
        """Asks for the trainer's next request, after registering it if that is needed."""
        try:
            if not self._is_registered:
                self._send(b"ctxt", _CONTEXT.pack(0, self._pids[0], _NO_JOB_ID))
            count = len(self._pids)
            query = struct.pack(
                f"=iiq{count}i", _EVENTS_AND_ACTIVITIES, count, _NO_JOB_ID, *self._pids
            )
            self._send(b"req", query)
            self._is_registered = True
        except OSError:  # The daemon is away, and will have forgotten this client.
            self._is_registered = False

    def answers(self) -> list[str]:
        """Returns the texts of the requests that have come, without waiting."""
        texts = []
        with suppress(OSError, struct.error):
            while True:
                datagram = self._socket.recv(_MAX_DATAGRAM_BYTES)
                size, message_type = _HEADER.unpack_from(datagram)
                if size and message_type.rstrip(b"\0") == b"req":
                    payload = datagram[_HEADER.size : _HEADER.size + size]
                    texts.append(payload.decode(errors="replace"))
        return texts

    def close(self) -> None:
        self._socket.close()
        is_abstract = self._address.startswith("\0")
        if not is_abstract:
            with suppress(OSError):
                os.unlink(self._address)

    def _send(self, message_type: bytes, payload: bytes) -> None:
        datagram = _HEADER.pack(len(payload), message_type) + payload
        self._socket.sendto(datagram, _socket_address("dynolog"))


def _socket_address(name: str) -> str:
    """Returns a socket's path, or its abstract name, which the daemon ends with a NUL."""
    folder = os.environ.get("KINETO_IPC_SOCKET_DIR")
    return os.path.join(folder, name) if folder else f"\0{name}\0"
