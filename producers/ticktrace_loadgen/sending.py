"""Publishes the hosts' batches: each host every second, and the hosts spread over that second."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ticktrace_loadgen.hosts import SimulatedHosts
from ticktrace_schemas import codec
from ticktrace_schemas.batch import Batch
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
    began = time.monotonic()
    for sent_at, batches in turns(hosts, seconds, is_paced, should_stop):
        sent.seconds = sent_at
        if is_paced:
            seconds_ahead = began + sent.seconds - time.monotonic()
            sent.max_seconds_behind = max(sent.max_seconds_behind, -seconds_ahead)
            time.sleep(max(seconds_ahead, 0))
        entries = [
            LogEntry(Topic.RAW, host_partition(host, partitions), value)
            for host, batch in batches
            for value in codec.encode(Topic.RAW, batch)
        ]
        log.append(entries)
        sent.records += len(entries)
        sent.bytes += sum(len(entry.value) for entry in entries)
    sent.events = hosts.events
    return sent


def turns(
    hosts: SimulatedHosts, seconds: int, is_spread: bool, should_stop: Callable[[], bool]
) -> Iterator[tuple[float, Iterator[tuple[int, Batch]]]]:
    """Yields each moment of the job at which some hosts send, with those hosts and their batches.

    Take a turn's batches before the next turn. Unless they are spread, all hosts send at once.
    """
    count = min(_TURNS_PER_SECOND, len(hosts)) if is_spread else 1
    for second in range(seconds):
        is_last = second + 1 == seconds or should_stop()
        for turn in range(count):
            sent_at = second + (turn + 1) / count
            in_turn = range(turn * len(hosts) // count, (turn + 1) * len(hosts) // count)
            # All ranks end at the same moment, so that none seems to have been left behind.
            job_seconds = second + 1 / count if is_last else sent_at
            yield sent_at, hosts.batches(in_turn, round(job_seconds * 1e9), is_last)
        if is_last:
            return


def host_partition(host: int, partitions: int) -> int:
    """The partition of `raw` that a host sends to."""
    return partition_of(f"host-{host}", partitions)
