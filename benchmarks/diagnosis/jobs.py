"""Draws healthy jobs. The ranks import this too, so it needs only the standard library."""

import random
from dataclasses import dataclass, replace

# The sizes of the data-parallel dimension and of the other one that each parallelism may have.
SHAPES = {
    "ddp": [(2, 1), (3, 1), (4, 1)],
    "fsdp": [(2, 1), (3, 1), (4, 1)],
    "tp": [(1, 2), (1, 2), (1, 4)],
    "tp+dp": [(2, 2)],
    "pp": [(1, 2), (1, 3), (1, 4)],
    "pp+dp": [(2, 2)],
}
CORES = 2
SAMPLE_BYTES = 32 * 1024
PAGE_BYTES = 4096
TABLE_BYTES = 128 * 1024 * 1024
TABLE_LOOKUPS = 4000  # in each step
PREFETCH = 2  # batches for each worker


@dataclass(frozen=True)
class Job:
    """A training job in which nothing is wrong. A count of 0 switches its feature off."""

    seed: int
    parallelism: str
    replicas: int
    ranks_per_replica: int
    hosts: int
    ranks_per_container: int  # A container is a set of control groups.
    memory_limit_bytes: int  # of each container
    pinned: bool  # whether each rank keeps to one core
    steps: int
    device_seconds: float  # the part of a step that stands in for a device
    blocks: int  # of the model, or of each stage of a pipeline
    width: int
    batch_size: int
    length: int  # of a sequence
    length_spread: float  # Each batch's length is within this share of `length`.
    accumulation: int  # batches in each step
    microbatches: int  # of a pipeline's batch
    schedule: str  # of a pipeline
    workers: int
    decode_seconds: float  # for each batch
    epoch_steps: int
    evaluate_every: int
    checkpoint_every: int
    log_every: int
    slow_first_steps: int
    cache_bytes: int
    cache_steps: int  # until the cache is full
    jitter: float  # the relative spread of each layer's time
    hiccup_chance: float  # that a rank stalls in a step
    has_table: bool  # an embedding table in a mapped file
    is_compiled: bool

    @property
    def ranks(self):
        return range(self.replicas * self.ranks_per_replica)

    @property
    def is_pipeline(self):
        return self.parallelism.startswith("pp")

    def host_of(self, rank):
        return rank * self.hosts // len(self.ranks)

    def host_name_of(self, rank):
        return f"node-{self.host_of(rank)}"

    def container_of(self, rank):
        return rank // self.ranks_per_container

    def core_of(self, rank):
        return rank * CORES // len(self.ranks)

    def replica_of(self, rank):
        return rank // self.ranks_per_replica


def draw_job(rng: random.Random, seed, parallelism):
    """Returns a job of about five seconds. Each of its pauses takes under 4% of that."""
    replicas, ranks_per_replica = rng.choice(SHAPES[parallelism])
    ranks = replicas * ranks_per_replica
    hosts = rng.choice([1, 2, ranks] if ranks % 2 == 0 else [1, ranks])
    # More ranks need more of the two cores, so their steps are longer.
    device_seconds = rng.uniform(0.045, 0.06) + 0.008 * (ranks - 2)
    steps = max(60, round(rng.uniform(3.6, 4.1) / device_seconds))
    is_pipeline = parallelism.startswith("pp")
    if parallelism == "ddp":
        blocks = rng.randint(2, 4)
    else:  # Each block has collectives of its own, which take long where ranks share a core.
        blocks = 2 if ranks <= CORES and not is_pipeline else 1
    job = Job(
        seed=seed,
        parallelism=parallelism,
        replicas=replicas,
        ranks_per_replica=ranks_per_replica,
        hosts=hosts,
        ranks_per_container=rng.choice([1, ranks // hosts]),
        memory_limit_bytes=rng.choice([2, 3, 4]) * 1024**3,
        pinned=rng.random() < 0.4,
        steps=steps,
        device_seconds=device_seconds,
        blocks=blocks,
        width=rng.choice([32, 48, 64]),
        batch_size=rng.choice([4, 8]),
        length=rng.choice([16, 24, 32]),
        length_spread=0 if is_pipeline else rng.choice([0, 0, 0.04]),
        accumulation=rng.choice([1, 1, 2]) if parallelism in ("ddp", "fsdp") else 1,
        microbatches=4,
        schedule=rng.choice(["Schedule1F1B", "ScheduleGPipe"]),
        workers=rng.choice([0, 0, 0, 1, 1, 2, 2, 3, 4, 6, 8]),
        decode_seconds=0,
        epoch_steps=rng.choice([steps, rng.randint(20, 40)]),
        evaluate_every=rng.choice([0, rng.randint(20, 35), rng.randint(20, 35)]),
        checkpoint_every=rng.choice([0, rng.randint(20, 45), rng.randint(20, 45)]),
        log_every=rng.choice([0, 5, 10]),
        slow_first_steps=rng.choice([0, 2, 4]),
        cache_bytes=rng.choice([0, rng.randint(10, 60) * 1024**2]),
        cache_steps=round(steps * rng.uniform(0.1, 0.35)),
        jitter=rng.uniform(0.01, 0.05),
        hiccup_chance=rng.choice([0, 0.005, 0.01]),
        has_table=rng.random() < 0.1,
        is_compiled=parallelism == "ddp" and rng.random() < 0.1,
    )
    # Workers hide the decoding, except at the start of an epoch.
    decode_share = rng.uniform(0.05, 0.3) if job.workers else rng.uniform(0, 0.02)
    return replace(job, decode_seconds=decode_share * device_seconds / job.accumulation)


@dataclass(frozen=True)
class Defect:
    """What is wrong in the script itself, on some ranks and from a step on. By default, nothing."""

    ranks: tuple[int, ...] = ()
    onset: int = 0
    decode_seconds: float = 0  # more, for each batch
    decodes_on_cpu: bool = False
    worker_start_seconds: float = 0  # If set, the workers are also started anew in each epoch.
    length_factor: float = 1
    batch_factor: float = 1
    leak_bytes: int = 0  # in each step
    collection_seconds: float = 0  # how long it takes to go through the live objects
    collect_every: int = 0
    collects_in_turns: bool = False
    recompile_share: float = 0  # of the steps
