"""Publishes the hosts' batches: each host every second, and the hosts spread over that second."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ticktrace_loadgen.hosts import SimulatedHosts
from ticktrace_schemas import codec
from ticktrace_schemas.topics import Topic, partition_of
from ticktrace_transport.log import Log, LogEntry

_TURNS_PER_SECOND = 20


@dataclass
class SentLoad:
    """What has been published."""

    seconds: float = 0  # of the job's time
    events: int = 0
    records: int = 0
    bytes: int = 0
    max_seconds_behind: float = 0


def send(
    log: Log, hosts: SimulatedHosts, seconds: int, is_paced: bool, should_stop: Callable[[], bool]
) -> SentLoad:
    """Sends so many seconds of the job. Unpaced, it sends each at once, and never waits."""
    sent = SentLoad()
    partitions = log.partitions(Topic.RAW)
    turns = min(_TURNS_PER_SECOND, len(hosts)) if is_paced else 1
    began = time.monotonic()
    for second in range(seconds):
        is_last = second + 1 == seconds or should_stop()
        for turn in range(turns):
            sent.seconds = second + (turn + 1) / turns
            if is_paced:
                seconds_ahead = began + sent.seconds - time.monotonic()
                sent.max_seconds_behind = max(sent.max_seconds_behind, -seconds_ahead)
                time.sleep(max(seconds_ahead, 0))
            in_turn = range(turn * len(hosts) // turns, (turn + 1) * len(hosts) // turns)
            # All ranks end at the same moment, so that none seems to have been left behind.
            job_seconds = second + 1 / turns if is_last else sent.seconds
            entries = [
                LogEntry(Topic.RAW, partition_of(f"host-{host}", partitions), value)
                for host, batch in hosts.batches(in_turn, round(job_seconds * 1e9), is_last)
                for value in codec.encode(Topic.RAW, batch)
            ]
            log.append(entries)
            sent.records += len(entries)
            sent.bytes += sum(len(entry.value) for entry in entries)
        if is_last:
            break
    sent.events = hosts.events
    return sent
