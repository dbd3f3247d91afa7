"""How a worker's HTTP server ends."""

import socket
import time

import pytest
from waitress.trigger import trigger

from ticktrace_cli.workers.metrics_server import listening


def test_it_ends_cleanly_when_a_response_wakes_its_thread_at_the_same_moment(monkeypatch):
    wake = trigger._physical_pull

    def wake_after_a_response_has(self):
        wake(self)
        time.sleep(0.2)
        wake(self)

    monkeypatch.setattr(trigger, "_physical_pull", wake_after_a_response_has)
    with listening("127.0.0.1", 0, list, {}) as port:
        pass
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
