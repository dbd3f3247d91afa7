"""Draws each seed's job and faults, and says who is at fault."""

import random
from dataclasses import dataclass, replace

from benchmarks.diagnosis.jobs import SHAPES, draw_job

LEAK = "memory_growth"
# A fault is named after the cause that a finding should give, and the leak after its kind.
FAULTS = (
    "cpu_contention",
    "cpu_throttled",
    "slow_link",
    "disk_io",
    "memory_pressure",
    "loader_too_slow",
    "loader_restart",
    "more_work",
    "gc",
    "recompilation",
    LEAK,
)
PARALLELISMS = tuple(SHAPES)


@dataclass(frozen=True)
class Fault:
    """What is planted in a job."""

    name: str
    ranks: tuple[int, ...]  # those that the mechanism acts on
    onset: int  # the first step that has it
    aim: float  # the share of the time that it is sized to cost; what it does cost is measured
    variant: float  # from 0 to 1, for the mechanism's own choices


@dataclass(frozen=True)
class Truth:
    """Which ranks a finding may name."""

    answers: list[set[int]]  # Each is a right answer. The empty set says that no rank stands out.
    culprits: set[int]  # To name only some of these is not right, but accuses nobody wrongly.

    def accuses_innocent(self, named):
        return named not in self.answers and not named <= self.culprits


def draw_case(seed):
    """Returns a healthy job, and one or two faults to plant in it, one at a time."""
    rng = random.Random(f"case {seed}")
    places = range(5 * seed // 3, 5 * (seed + 1) // 3)  # five faults to three jobs
    names = [_deal(FAULTS, "faults", place) for place in places]
    # Only the plain data-parallel jobs are compiled.
    parallelisms = ("ddp", "fsdp") if "recompilation" in names else PARALLELISMS
    job = draw_job(rng, seed, _deal(parallelisms, "parallelisms", seed))
    for name in names:
        job = _make_room(rng, job, name)
    return job, [_draw_fault(rng, job, name) for name in dict.fromkeys(names)]


def _deal(cards, deck_name, position):
    """Deals from one shuffled deck after another, so that a run has about as many of each."""
    deck, place = divmod(position, len(cards))
    return random.Random(f"{deck_name} {deck}").sample(cards, len(cards))[place]


def _make_room(rng, job, name):
    """Returns the job with what the fault needs. Healthy jobs have all of this by draw too."""
    if name == "cpu_contention":
        return replace(job, pinned=True)
    if name == "slow_link" and job.hosts == 1:
        return replace(job, hosts=len(job.ranks), ranks_per_container=1)
    if name == "memory_pressure":
        return replace(job, has_table=True)
    if name == "loader_restart":
        return replace(job, workers=rng.randint(1, 3), epoch_steps=rng.randint(10, 20))
    if name == "recompilation":
        return replace(job, is_compiled=True)
    return job


def _draw_fault(rng, job, name):
    rank = rng.choice(job.ranks)
    onset = rng.choice([0, *(round(job.steps * rng.uniform(0.2, 0.5)) for _ in range(2))])
    later_onset = onset or round(job.steps * rng.uniform(0.2, 0.5))
    everyone = tuple(job.ranks)

    def sharing(place_of):
        return tuple(other for other in job.ranks if place_of(other) == place_of(rank))

    if name == "cpu_contention":
        # A busy process takes the core from every rank that is pinned to it, on whichever host.
        ranks = rng.choice([sharing(job.core_of)] * 4 + [everyone])
    elif name in ("cpu_throttled", "disk_io", "memory_pressure"):
        # A limit holds for all ranks of a container.
        ranks = rng.choice([sharing(job.container_of)] * 3 + [sharing(job.host_of), everyone])
    elif name == "slow_link":
        ranks = sharing(job.host_of)
        # A link that was always slow, with no other to set beside it, is just a slower cluster.
        has_other_links = job.hosts > 2 and job.parallelism in ("pp", "pp+dp", "tp+dp")
        onset = onset if has_other_links else later_onset
    elif name == "loader_restart":
        ranks = everyone  # It is a setting of the script.
        onset = 0
    elif name == "more_work":
        # The ranks of a replica work on one batch together.
        ranks = sharing(job.replica_of)
        if ranks == everyone:  # Batches that were always larger, on all ranks, are another job.
            onset = later_onset
        elif job.is_pipeline:
            onset = 0
    else:
        ranks = rng.choice([(rank,)] * 3 + [sharing(job.host_of), everyone])
    return Fault(name, ranks, onset, aim=rng.uniform(0.05, 0.52), variant=rng.random())


def truth_of(job, fault):
    """Returns who is at fault: the ranks that the mechanism acts on, never those that wait."""
    ranks = set(fault.ranks)
    everyone = set(job.ranks)
    if ranks == everyone:  # There is no culprit, so to single out some ranks accuses innocents.
        return Truth([set(), everyone], set())
    answers = [ranks]
    if fault.name == "slow_link":
        # A host's link slows its traffic with every other host, and that is what gives it away.
        # If it talks to only one, the link belongs to both alike. It is then right to name both
        # ends too, as ranks or as whole hosts, but never the far end alone.
        crossing = [pair for pair in _talking_pairs(job) if len(pair & ranks) == 1]
        ends = set().union(*crossing)
        hosts = {job.host_of(rank) for rank in ends}
        if len(hosts) == 2:
            answers += [ends, ends & ranks, {r for r in job.ranks if job.host_of(r) in hosts}]
        if job.hosts == 2:
            answers.append(set())
    return Truth(answers, ranks)


def _talking_pairs(job):
    """Yields the pairs of ranks that exchange activations or gradients."""
    for first in job.ranks:
        for second in job.ranks[first + 1 :]:
            if job.replica_of(first) != job.replica_of(second):
                talks = (second - first) % job.ranks_per_replica == 0
            else:
                talks = second == first + 1 or not job.is_pipeline
            if talks:
                yield {first, second}
