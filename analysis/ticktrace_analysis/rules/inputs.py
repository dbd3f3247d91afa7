"""The input pipeline. The thresholds for queues and CPUs are those of MindInsight's proposer."""

from dataclasses import asdict

import numpy as np

from ticktrace_analysis import episodes, findings
from ticktrace_analysis.arrays import mean, quantile
from ticktrace_analysis.episodes import WARNING
from ticktrace_analysis.findings import Finding, agree
from ticktrace_analysis.job import Job
from ticktrace_schemas.rows import Array

EMPTY_WARNING, EMPTY_CRITICAL, BUSY_PERCENT = 0.3, 0.7, 80
_FEWEST_CPU_SAMPLES = 3
_MORE_WORKERS = (
    "Give the loader more workers (`num_workers`, `num_parallel_workers`), and keep them between"
    " epochs. If that changes nothing, its storage is slow."
)
_SATURATED = (
    "The CPU is already saturated, so more workers will not help: make each sample cheaper, prepare"
    " the data beforehand, or get more cores."
)
_BY_STAGE = {
    "data transmission": "Batches are ready on the host and late on the device: make them smaller,"
    " use pinned memory, and copy them ahead of time.",
    "the trainer": "Batches are ready, and taking one is slow: hand over a few large tensors rather"
    " than many objects, and move work from the training process into the workers.",
}


def find_starvation(job: Job, known: list[Finding]) -> list[Finding]:
    times = job.times
    if "data" not in times.used:
        return _by_queues(job)
    blamed = [rank for finding in known if finding.phase == "data" for rank in finding.ranks]
    waits = np.where(np.isin(times.ranks, blamed), np.nan, times["data"])
    # In a pipeline only some stages load, and a single late rank is a straggler.
    lost = np.nan_to_num([quantile(waits[:, peers], 0.5) for peers in job.peers]).max(axis=0)
    episode = episodes.find(lost, times.step_ns, job.is_capture)
    if not episode or (episode.pattern == "capture" and len(episode.at) < len(times) / 2):
        return _by_queues(job) if lost.sum() >= WARNING / 2 * times.step_ns.sum() else []
    by_rank = mean(waits[episode.hits], axis=0)
    ranks = times.ranks[by_rank >= lost[episode.hits].mean() / 2].tolist()
    advice, evidence = explain(job, ranks, episode.at)
    return [
        findings.of_episode(
            "input_starvation",
            episode,
            times,
            f"{agree(ranks, 'waits', 'wait')} for data {episode.share:.0%} of the time {{when}}",
            advice,
            ranks=ranks,
            phase="data",
            evidence={"data_ms": findings.ms(lost[episode.hits].mean()), **evidence},
        )
    ]


def explain(job: Job, ranks: list[int], at: Array | None) -> tuple[str, dict[str, object]]:
    """Advice and evidence, for ranks that wait for data in the steps at these places."""
    queues = job.history.supply.queues(ranks, None if at is None else job.times.steps[at])
    stage = "data processing"
    if "host" in queues and queues["host"].empty_share <= EMPTY_WARNING:
        stage = "the trainer"
    if stage != "data processing" or "host" not in queues:
        stage = "data transmission" if "device" in queues and queues["device"].empty else stage
    evidence: dict[str, object] = {f"{name}_queue": asdict(q) for name, q in queues.items()}
    evidence["stage"] = stage
    loads = [busy for host, busy in cpu_during(job, at).items() if host in job.hosts_of(ranks)]
    if loads:
        evidence["cpu_busy_percent"] = round(max(loads))
    is_saturated = round(max(loads, default=0)) > BUSY_PERCENT
    return _BY_STAGE.get(stage, _SATURATED if is_saturated else _MORE_WORKERS), evidence


def cpu_during(job: Job, at: Array | None, least_samples: int = 1) -> dict[str, float]:
    """Each host's mean, from the first to the last of these steps, or of all."""
    times = job.times
    if not len(times):
        return job.history.supply.cpu(-(1 << 63), 1 << 63, least_samples)
    first, last = (0, -1) if at is None else at[[0, -1]]
    until_ns = int(times.starts_ns[last]) + int(times.step_ns[last])
    return job.history.supply.cpu(int(times.starts_ns[first]), until_ns, least_samples)


def add_saturation(job: Job, known: list[Finding]) -> list[Finding]:
    """A job that computes on the CPU is meant to fill it: there it takes a slowdown to count."""
    slowdown = next((finding for finding in known if finding.kind == "slowdown"), None)
    steps, at = job.times.steps, None
    if slowdown and slowdown.steps:
        at = np.flatnonzero((steps >= slowdown.steps[0]) & (steps <= slowdown.steps[1]))
        at = at if len(at) else None
    loads = cpu_during(job, at, _FEWEST_CPU_SAMPLES)
    busy = {host: round(load) for host, load in loads.items() if round(load) > BUSY_PERCENT}
    if at is not None and at[0]:
        before = cpu_during(job, np.arange(at[0]))
        slowdown = slowdown if any(before.get(host, 100) <= BUSY_PERCENT for host in busy) else None
    is_told = any(finding.phase == "data" for finding in known if finding is not slowdown)
    if not busy or is_told or not (slowdown or job.history.uses_device):
        return known
    where = next(iter(busy)) if len(busy) == 1 else f"{len(busy)} hosts"
    finding = slowdown or Finding("", "warning", "", "", steps=(int(steps[0]), int(steps[-1])))
    effect = slowdown.summary.partition(":")[2] if slowdown else " it may hold up kernel launches"
    finding.summary = f"the CPU of {where} is {max(busy.values())}% busy:{effect}"
    finding.kind, finding.hosts = "cpu_saturation", sorted(busy)
    finding.ranks = sorted(rank for rank, host in job.hosts.items() if host in busy)
    finding.since_ns = finding.since_ns or int(job.times.starts_ns[0])
    finding.example = finding.example or (max(int(steps[-1]) - 9, 0), int(steps[-1]))
    finding.evidence["cpu_busy_percent"] = max(busy.values())
    finding.advice = (
        "See what else runs there. Lower the loaders' workers and `OMP_NUM_THREADS`, or get more"
        " cores."
    )
    return known if slowdown else [*known, finding]


def _by_queues(job: Job) -> list[Finding]:
    """Where the wait is not traced, or costs little so far, an empty queue still tells."""
    times, ranks = job.times, job.history.supply.ranks
    queues = job.history.supply.queues(ranks, times.steps if len(times) else None)
    name = max(queues, key=lambda name: queues[name].empty_share, default=None)
    if not name or (queue := queues[name]).empty_share <= EMPTY_WARNING:
        return []
    if queue.total < episodes.HELD_STEPS * len(ranks) and not job.attempt.streams[0].imported:
        return []
    advice, evidence = explain(job, ranks, None)
    is_critical = queue.empty_share > EMPTY_CRITICAL and "data" not in times.used
    steps = (int(times.steps[0]), int(times.steps[-1])) if len(times) else None
    return [
        Finding(
            "input_starvation",
            "critical" if is_critical else "warning",
            f"{queue.empty:,} of {queue.total:,} batches found the {name} queue empty",
            advice,
            ranks,
            steps=steps,
            since_ns=int(times.starts_ns[0]) if len(times) else None,
            phase="data",
            evidence=evidence,
            example=steps and (max(steps[1] - 9, steps[0]), steps[1]),
        )
    ]
