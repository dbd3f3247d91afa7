"""Plants each fault, at a strength that is worked out from the healthy job's own figures."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.diagnosis.faults import LEAK
from benchmarks.diagnosis.jobs import (
    PREFETCH,
    SAMPLE_BYTES,
    TABLE_BYTES,
    TABLE_LOOKUPS,
    Defect,
)

_QUOTA_PERIOD_US = 100_000  # Kubernetes' and Docker's
_DEFAULT_SHARES = 1024
_MAX_COLLECTION_SECONDS = 0.08
_COMPILATION_SECONDS = 0.04  # about, for the job's small function and the eager backend
_WORKER_FORK_SECONDS = 0.015  # about


@dataclass(frozen=True)
class Mechanism:
    """A defect in the script, or something that is done to the job's cluster at the onset."""

    defect: Defect = field(default_factory=Defect)
    onset: int = 0
    start: Callable = lambda cluster: None


def mechanism_of(job, fault, twin, machine):
    """Returns the mechanism for a fault. `twin` is the measurement of the healthy job."""
    return _MECHANISMS[fault.name](job, fault, twin, machine)


def _slow_step_seconds(fault, twin):
    return twin.step_seconds / (1 - fault.aim)


def _extra_seconds(fault, twin):
    return _slow_step_seconds(fault, twin) - twin.step_seconds


def _containers(job, fault):
    return sorted({job.container_of(rank) for rank in fault.ranks})


def _defect(fault, **settings):
    return Mechanism(Defect(fault.ranks, fault.onset, **settings))


def _loading_seconds(job, fault, twin):
    """Returns the time in which a loader is to make a step's batches, with its queue in mind."""
    steps = job.steps - fault.onset
    queued_steps = job.workers * PREFETCH / job.accumulation if fault.onset else 0
    return _slow_step_seconds(fault, twin) * steps / max(steps - queued_steps, steps / 2)


def _busy_processes(job, fault, twin, machine):
    """Other containers spin on the ranks' core, and the scheduler shares it out by weight."""
    cpu_seconds = max(twin.cpu_seconds[container] for container in _containers(job, fault))
    # For each second that a rank runs, the busy processes get `weight` seconds. The scheduler
    # favours a process that has slept, which hides some of that from a rank alone on its core.
    # Ranks that share one also wait for each other's turns, so there far less is needed.
    if sum(job.core_of(rank) == job.core_of(fault.ranks[0]) for rank in job.ranks) == 1:
        weight = (_extra_seconds(fault, twin) + twin.step_seconds / 3) / cpu_seconds
    else:
        weight = 0.4 * _extra_seconds(fault, twin) / cpu_seconds
    count = 1 + int(3 * fault.variant)

    def start(cluster):
        for core in {job.core_of(rank) for rank in fault.ranks}:
            spin = ["taskset", "-c", machine.cores[core], sys.executable, "-Sc", "while True: pass"]
            for number in range(count):
                neighbour, _ = cluster.start(f"busy-{core}-{number}", spin)
                neighbour.write("cpu.shares", round(_DEFAULT_SHARES * weight / count))

    return Mechanism(onset=fault.onset, start=start)


def _cpu_quota(job, fault, twin, machine):
    """The container gets less CPU time than its steps need."""

    def start(cluster):
        for container in _containers(job, fault):
            cores = twin.cpu_seconds[container] / _slow_step_seconds(fault, twin)
            cluster.containers[container].write("cpu.cfs_period_us", _QUOTA_PERIOD_US)
            cluster.containers[container].write("cpu.cfs_quota_us", round(cores * _QUOTA_PERIOD_US))

    return Mechanism(onset=fault.onset, start=start)


def _limited_link(job, fault, twin, machine):
    """A token bucket limits the host's link."""
    host = job.host_of(fault.ranks[0])
    rate = twin.link_bytes[host] / _extra_seconds(fault, twin)
    return Mechanism(onset=fault.onset, start=lambda cluster: cluster.network.limit(host, rate))


def _slow_disk(job, fault, twin, machine):
    """The block layer throttles the container's reads, by their bytes or by their number."""
    samples = job.ranks_per_container * job.batch_size * job.accumulation
    rate = samples / _loading_seconds(job, fault, twin)
    unit, limit = ("bps", rate * SAMPLE_BYTES) if fault.variant < 0.5 else ("iops", rate)

    def start(cluster):
        for container in _containers(job, fault):
            setting = f"{machine.disk} {round(limit)}"
            cluster.containers[container].write(f"blkio.throttle.read_{unit}_device", setting)

    return Mechanism(onset=fault.onset, start=start)


def _memory_limit(job, fault, twin, machine):
    """The mapped table no longer fits in the container, so lookups fault its pages back in."""
    missing = _extra_seconds(fault, twin) / (TABLE_LOOKUPS * machine.major_fault_seconds)
    # Some of the table stays, so that there is always something to reclaim, and no OOM kill.
    cut_bytes = min(missing, 0.7) * TABLE_BYTES

    def start(cluster):
        for container in _containers(job, fault):
            limit = round(twin.memory_bytes[container] - cut_bytes)
            cluster.containers[container].write("memory.limit_in_bytes", limit)

    return Mechanism(onset=fault.onset, start=start)


def _slow_decoding(job, fault, twin, machine):
    """Samples take longer to decode than the loader's workers can hide."""
    if job.workers:
        step_seconds = _loading_seconds(job, fault, twin) * job.workers
        return _defect(fault, decode_seconds=step_seconds / job.accumulation - job.decode_seconds)
    # Real arithmetic would take a shared core from another rank, and so plant a second fault.
    has_own_core = len(job.ranks) <= len(machine.cores)
    seconds = _extra_seconds(fault, twin) / job.accumulation
    return _defect(fault, decode_seconds=seconds, decodes_on_cpu=has_own_core)


def _restarting_workers(job, fault, twin, machine):
    """Without `persistent_workers`, each epoch forks the workers, which open their data again."""
    restarts = math.ceil(job.steps / job.epoch_steps) - 1
    seconds = _extra_seconds(fault, twin) * job.steps / restarts
    seconds -= _WORKER_FORK_SECONDS * job.workers * len(job.ranks)
    return _defect(fault, worker_start_seconds=max(seconds, 0.001))


def _larger_batches(job, fault, twin, machine):
    """The replica's batches have longer sequences, or more of them."""
    factor = 1 + _extra_seconds(fault, twin) / job.device_seconds
    if job.is_pipeline or fault.variant < 0.6:
        return _defect(fault, length_factor=factor)
    return _defect(fault, batch_factor=factor)


def _collections(job, fault, twin, machine):
    """The script holds many objects, and calls `gc.collect` every few steps."""
    extra_seconds = _extra_seconds(fault, twin)
    every = max(1, min(8, int(_MAX_COLLECTION_SECONDS / extra_seconds)))
    in_turns = fault.variant < 0.5
    stalled_steps = len({rank % every for rank in fault.ranks}) if in_turns else 1
    seconds = extra_seconds * every / stalled_steps
    return _defect(
        fault, collection_seconds=seconds, collect_every=every, collects_in_turns=in_turns
    )


def _recompilations(job, fault, twin, machine):
    """A Python number that a compiled function depends on keeps changing."""
    return _defect(fault, recompile_share=_extra_seconds(fault, twin) / _COMPILATION_SECONDS)


def _leak(job, fault, twin, machine):
    """The script keeps a tensor of 0.5 to 4 MB from each step."""
    return _defect(fault, leak_bytes=round((0.5 + 3.5 * fault.variant) * 1024**2))


_MECHANISMS = {
    "cpu_contention": _busy_processes,
    "cpu_throttled": _cpu_quota,
    "slow_link": _limited_link,
    "disk_io": _slow_disk,
    "memory_pressure": _memory_limit,
    "loader_too_slow": _slow_decoding,
    "loader_restart": _restarting_workers,
    "more_work": _larger_batches,
    "gc": _collections,
    "recompilation": _recompilations,
    LEAK: _leak,
}
