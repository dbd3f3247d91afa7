"""Publishes the hosts' batches: each host every second, and the hosts spread over it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ticktrace_loadgen.hosts import SimulatedHosts
from ticktrace_schemas import codec
from ticktrace_schemas.topics import Topic, partition_of
from ticktrace_transport.log import Entry, Log

_TURNS = 20  # in a second


@dataclass
class Sent:
    seconds: float = 0  # of the job's time
    records: int = 0
    bytes: int = 0
    behind: float = 0  # the most seconds that it has been


def send(
    log: Log, hosts: SimulatedHosts, seconds: int, is_paced: bool, stop: Callable[[], bool]
) -> Sent:
    """Unpaced, it sends a second's batches at once and never waits."""
    sent, partitions, began = Sent(), log.partitions(Topic.RAW), time.monotonic()
    turns, is_last = min(_TURNS, len(hosts)) if is_paced else 1, False
    while not is_last:
        second = round(sent.seconds)
        is_last = second + 1 >= seconds or stop()
        for turn in range(turns):
            sent.seconds = second + (turn + 1) / turns
            if is_paced:
                early = began + sent.seconds - time.monotonic()
                sent.behind = max(sent.behind, -early)
                time.sleep(max(early, 0))
            own = range(turn * len(hosts) // turns, (turn + 1) * len(hosts) // turns)
            # All ranks end at the same moment, so that none seems to have been left behind.
            ns = round((second + 1 / turns if is_last else sent.seconds) * 1e9)
            entries = [
                Entry(Topic.RAW, partition_of(f"host-{host}", partitions), value)
                for host, batch in hosts.batches(own, ns, is_last)
                for value in codec.encode(Topic.RAW, batch)
            ]
            log.append(entries)
            sent.records += len(entries)
            sent.bytes += sum(len(entry.value) for entry in entries)
    return sent
