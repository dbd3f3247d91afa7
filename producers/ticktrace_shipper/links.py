"""Posts the counters of the host's InfiniBand ports in its trainers' rings.

The shipper reads them once for all ranks, and on a thread of its own: a driver asks the adapter's
firmware for each, which takes long.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from ticktrace._shared import posts
from ticktrace_shipper.ring_file import RingFile

ADAPTERS = Path("/sys/class/infiniband")
_CPU_SHARE = 0.0003  # of a core. Where readings cost more, they come less often.
_MAX_REST_SECONDS = 10
_FAULTS = (
    *("link_downed", "link_error_recovery", "symbol_error"),
    *("port_rcv_errors", "local_link_integrity_errors"),
)
# For each counter of a port, the word of a ring that it adds to, and its unit.
_COUNTERS = {
    **dict.fromkeys(_FAULTS, (posts.LINK_ERRORS, 1)),
    "port_xmit_wait": (posts.LINK_CONGESTION, 1),
    "port_xmit_discards": (posts.LINK_CONGESTION, 1),
    "port_xmit_data": (posts.LINK_SENT_BYTES, 4),
    "port_rcv_data": (posts.LINK_RECEIVED_BYTES, 4),
}
_WORD_MASK = (1 << 62) - 1

_Reading = dict[tuple[str, str], int]  # by port and counter


class LinkCounters:
    """Follows the ports while the host has trainers. Without any port, it does nothing."""

    def __init__(self) -> None:
        self._ports = sorted(ADAPTERS.glob("*/ports/*"))
        # An adapter of another kind, such as AWS's EFA, never has these counters.
        self._expects_counters = any(map(_is_infiniband, self._ports))
        self._readings: SimpleQueue[_Reading] = SimpleQueue()
        self._last: _Reading = {}
        self._is_wanted = threading.Event()
        if self._ports:
            threading.Thread(target=self._read_when_wanted, name="links", daemon=True).start()

    def post(self, rings: Sequence[RingFile]) -> None:
        """Adds what has grown to the trainers among these, and asks for another reading."""
        if not self._ports:
            return
        trainers = [ring for ring in rings if ring.is_trainer]
        while not self._readings.empty():
            self._post_reading(self._readings.get(), trainers)
        if trainers:
            self._is_wanted.set()
        else:
            self._last = {}  # What grows from now on is no later job's.

    def _post_reading(self, reading: _Reading, trainers: list[RingFile]) -> None:
        growth = Counter[int]()
        for key, value in reading.items():
            word, unit = _COUNTERS[key[1]]
            growth[word] += unit * max(value - self._last.get(key, value), 0)  # It may be reset.
        self._last |= reading
        for ring in trainers:
            for word, amount in growth.items():
                ring.header[word] = (ring.header[word] + amount) & _WORD_MASK
            if reading:
                posts.beat(ring.header, posts.LINK_PULSE)
            elif self._expects_counters:
                ring.header[posts.LINK_PULSE] = posts.UNREADABLE

    def _read_when_wanted(self) -> None:
        ports = list(map(str, self._ports))
        while self._is_wanted.wait():
            began = time.thread_time()
            self._readings.put(_read_counters(ports))
            self._is_wanted.clear()
            time.sleep(min((time.thread_time() - began) / _CPU_SHARE, _MAX_REST_SECONDS))


def _is_infiniband(port: Path) -> bool:
    try:
        return (port / "link_layer").read_text().strip() == "InfiniBand"
    except OSError:
        return False


def _read_counters(ports: list[str]) -> _Reading:
    reading = {}
    for port in ports:
        for name in _COUNTERS:
            # A counter that the adapter lacks is missing, or says "N/A (no PMA)".
            with suppress(OSError, ValueError):
                reading[port, name] = _read_number(f"{port}/counters/{name}")
    return reading


def _read_number(path: str) -> int:
    fd = os.open(path, os.O_RDONLY)
    try:
        return int(os.read(fd, 64))
    finally:
        os.close(fd)
