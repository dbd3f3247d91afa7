"""The input pipeline. The thresholds for queues and CPUs are those of MindInsight's proposer."""

from dataclasses import asdict

import numpy as np

from ticktrace_analysis import findings
from ticktrace_analysis.findings import RenderedFinding, agree, name_ranks
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.arrays import mean, quantile
from ticktrace_analysis.model.episodes import WARNING
from ticktrace_analysis.model.evidence.input_queues import QueueStats
from ticktrace_analysis.model.job import JobModel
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
_FREE_THE_CPU = (
    "See what else runs there. Lower the loaders' workers and `OMP_NUM_THREADS`, or get more cores."
)
_BY_STAGE = {
    "data transmission": "Batches are ready on the host and late on the device: make them smaller,"
    " use pinned memory, and copy them ahead of time.",
    "the trainer": "Batches are ready, and taking one is slow: hand over a few large tensors rather"
    " than many objects, and move work from the training process into the workers.",
}


def find_starvation(job: JobModel, known: list[RenderedFinding]) -> list[RenderedFinding]:
    times = job.times
    if "data" not in times.used:
        return _by_queues(job, _with_empty_queues(job))
    blamed = [rank for finding in known if finding.phase == "data" for rank in finding.ranks]
    waits = np.where(np.isin(times.ranks, blamed), np.nan, times["data"])
    # In a pipeline only some stages load, and a single late rank is a straggler.
    lost = np.nan_to_num([quantile(waits[:, peers], 0.5) for peers in job.peers]).max(axis=0)
    episode = episodes.find(lost, times.step_ns, job.is_capture)
    if not episode or (episode.pattern == "capture" and len(episode.at) < len(times) / 2):
        is_costly = lost.sum() >= WARNING / 2 * times.step_ns.sum()
        return _by_queues(job, _with_empty_queues(job)) if is_costly else []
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


def stage_at_fault(queues: dict[str, QueueStats]) -> str:
    """If batches are late."""
    is_fed = "host" in queues and queues["host"].empty_share <= EMPTY_WARNING
    if (is_fed or "host" not in queues) and "device" in queues and queues["device"].empty:
        return "data transmission"
    return "the trainer" if is_fed else "data processing"


def explain(job: JobModel, ranks: list[int], at: Array | None) -> tuple[str, dict[str, object]]:
    """Advice and evidence, for ranks that wait for data in the steps at these places."""
    queues = job.history.supply.queues(ranks, None if at is None else job.times.steps[at])
    evidence: dict[str, object] = {f"{name}_queue": asdict(q) for name, q in queues.items()}
    evidence["stage"] = stage = stage_at_fault(queues)
    loaders = [loader for rank, loader in job.history.loaders.items() if rank in ranks]
    loads = [busy for host, busy in cpu_during(job, at).items() if host in job.hosts_of(ranks)]
    if loads := loads or [busy for each in loaders if (busy := each.cpu_busy_percent) is not None]:
        evidence["cpu_busy_percent"] = round(max(loads))
    is_saturated = round(max(loads, default=0)) > BUSY_PERCENT
    advice = _BY_STAGE.get(stage, _SATURATED if is_saturated else _MORE_WORKERS)
    slowest = ", ".join(dict.fromkeys(name for each in loaders for name in each.bottlenecks()))
    if slowest and stage == "data processing":
        evidence["bottleneck"], advice = slowest, f"The pipeline is held up by {slowest}. {advice}"
    return advice, evidence


def cpu_during(job: JobModel, at: Array | None, least_samples: int = 1) -> dict[str, float]:
    """Each host's mean, from the first to the last of these steps, or of all."""
    times = job.times
    if not len(times):
        return job.history.supply.cpu(-(1 << 63), 1 << 63, least_samples)
    first, last = (0, -1) if at is None else at[[0, -1]]
    until_ns = int(times.starts_ns[last]) + int(times.step_ns[last])
    return job.history.supply.cpu(int(times.starts_ns[first]), until_ns, least_samples)


def add_saturation(job: JobModel, known: list[RenderedFinding]) -> list[RenderedFinding]:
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
    finding = slowdown or RenderedFinding(
        "", "warning", "", "", steps=(int(steps[0]), int(steps[-1]))
    )
    effect = slowdown.summary.partition(":")[2] if slowdown else " it may hold up kernel launches"
    finding.summary = f"the CPU of {where} is {max(busy.values())}% busy:{effect}"
    finding.kind, finding.hosts = "cpu_saturation", sorted(busy)
    finding.ranks = sorted(rank for rank, host in job.hosts.items() if host in busy)
    finding.since_ns = finding.since_ns or int(job.times.starts_ns[0])
    finding.example = finding.example or (max(int(steps[-1]) - 9, 0), int(steps[-1]))
    finding.evidence["cpu_busy_percent"] = max(busy.values())
    finding.advice = _FREE_THE_CPU
    return known if slowdown else [*known, finding]


def find_busy_loaders(job: JobModel, known: list[RenderedFinding]) -> list[RenderedFinding]:
    loads = {rank: each.cpu_busy_percent or 0 for rank, each in job.history.loaders.items()}
    told = {rank for f in known if "cpu_busy_percent" in f.evidence for rank in f.ranks}
    ranks = sorted(rank for rank, busy in loads.items() if busy > BUSY_PERCENT and rank not in told)
    if not ranks:
        return []
    busiest = max(loads[rank] for rank in ranks)
    summary = f"the CPU of {name_ranks(ranks)} is {busiest}% busy beside its input pipeline"
    evidence = {"cpu_busy_percent": busiest}
    return [
        RenderedFinding(
            "cpu_saturation", "warning", summary, _FREE_THE_CPU, ranks, evidence=evidence
        )
    ]


def _by_queues(job: JobModel, ranks: list[int]) -> list[RenderedFinding]:
    """Where the wait is not traced, or costs little so far, an empty queue still tells."""
    times, supply = job.times, job.history.supply
    queues = supply.queues(ranks, times.steps if len(times) else None)
    name = max(queues, key=lambda name: queues[name].empty_share, default=None)
    if not name:
        return []
    if queues[name].empty_share <= EMPTY_WARNING:
        # MindInsight warns of a device queue that is ever empty.
        if not job.history.loaders or stage_at_fault(queues) != "data transmission":
            return []
        name = "device"
    queue, is_imported = queues[name], job.attempt.streams[0].imported
    if queue.total < episodes.HELD_STEPS * len(ranks) and not is_imported:
        return []
    advice, evidence = explain(job, ranks, None)
    is_critical = queue.empty_share > EMPTY_CRITICAL and "data" not in times.used
    steps = (int(times.steps[0]), int(times.steps[-1])) if len(times) else None
    summary = f"{queue.empty:,} of {queue.total:,} batches found the {name} queue empty"
    return [
        RenderedFinding(
            "input_starvation",
            "critical" if is_critical else "warning",
            summary + f" on {name_ranks(ranks)}" * (len(ranks) < len(supply.ranks)),
            advice,
            ranks,
            steps=steps,
            since_ns=int(times.starts_ns[0]) if len(times) else None,
            phase="data",
            evidence=evidence,
            example=steps and (max(steps[1] - 9, steps[0]), steps[1]),
        )
    ]


def _with_empty_queues(job: JobModel) -> list[int]:
    """MindData's profiles are judged rank by rank, so that the others do not hide one."""
    supply = job.history.supply
    if not job.history.loaders:
        return supply.ranks
    return [rank for rank in supply.ranks if stage_at_fault(supply.queues([rank])) != "the trainer"]
