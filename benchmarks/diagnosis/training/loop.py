"""One rank's training loop."""

import gc
import io
import random
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch._dynamo  # The optimizer imports it, and here that is before the fork.
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from benchmarks.diagnosis.training.loading import Table, evaluation_loader, training_batches
from benchmarks.diagnosis.training.model import Device, Model
from benchmarks.diagnosis.training.parallel import Layered, Pipeline

_EVALUATION_BATCHES = 2
_UPLOAD_SHARE = 0.025  # of the time, for checkpoints
_LOGGING_SECONDS = 0.002


def train(rank, orders, around_step=nullcontext):
    """Trains. `around_step` is given the model, and returns a context for one step."""
    orders.take_place(rank)
    dist.init_process_group("gloo")
    trainer = Trainer(rank, orders)
    with open(orders.progress, "w", buffering=1) as progress:
        for step in range(orders.job.steps):
            trainer.run_step(step, around_step)
            if rank == 0:
                print(time.monotonic(), file=progress)
    dist.barrier()
    dist.destroy_process_group()


class Trainer:
    """A rank's model, data and habits."""

    def __init__(self, rank, orders):
        job = orders.job
        self._rank = rank
        self._orders = orders
        self._job = job
        self._rng = random.Random(f"hiccups {job.seed} {rank}")
        self._live_objects = _live_objects(orders.defect_at(rank, job.steps).collection_seconds)
        self._kept = []
        table = Table(orders.places[rank]["table"], [job.seed, rank]) if job.has_table else None
        torch.manual_seed(job.seed)
        self._device = Device(job, rank)
        self._model = Model(job, self._device, table)
        self._parallel = (Pipeline if job.is_pipeline else Layered)(job, self._model)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=1e-3, momentum=0.9)
        self._batches = training_batches(rank, orders)

    def run_step(self, step, around_step):
        """Updates the weights once, and does what is due after that."""
        job = self._job
        defect = self._orders.defect_at(self._rank, step)
        self._device.slowness = self._slowness(step)
        self._model.versions = _versions(step - defect.onset, defect.recompile_share)
        batch = next(self._batches)
        with around_step(self._parallel.module):
            for remaining in reversed(range(job.accumulation)):
                loss = self._parallel.train(batch, is_last=not remaining)
                if remaining:
                    batch = next(self._batches)
            self._optimizer.step()
            self._optimizer.zero_grad()
            self._use_memory(step, defect)
        if _is_due(step, job.log_every):
            self._log(step, loss)
        if _is_due(step, job.evaluate_every):
            self._evaluate(length=batch.shape[1] if job.is_pipeline else job.length)
        if _is_due(step, job.checkpoint_every):
            self._save()

    def _slowness(self, step):
        """The first steps are slower, as while kernels are tuned, and now and then one stalls."""
        warm_up = max(0, 1 - step / self._job.slow_first_steps) if self._job.slow_first_steps else 0
        hiccup = self._rng.uniform(0.2, 0.6) if self._rng.random() < self._job.hiccup_chance else 0
        return 1 + warm_up + hiccup

    def _use_memory(self, step, defect):
        job = self._job
        cached_bytes = job.cache_bytes // job.cache_steps if step < job.cache_steps else 0
        if cached_bytes + defect.leak_bytes:
            self._kept.append(torch.ones(cached_bytes + defect.leak_bytes, dtype=torch.uint8))
        if _is_due(step + self._rank * defect.collects_in_turns, defect.collect_every):
            gc.collect()

    def _log(self, step, loss):
        dist.all_reduce(loss)
        if self._rank == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
            time.sleep(_LOGGING_SECONDS)

    def _evaluate(self, length):
        batches = 1 if self._job.is_pipeline else _EVALUATION_BATCHES
        self._parallel.module.eval()
        with torch.no_grad():
            for batch in evaluation_loader(self._rank, self._orders, length, batches):
                self._parallel.evaluate(batch)
        self._parallel.module.train()

    def _save(self):
        """Under DDP, rank 0 saves the weights while the others wait. Else each saves its own."""
        job = self._job
        if self._rank == 0 or job.parallelism != "ddp":
            weights = [
                weight.to_local() if isinstance(weight, DTensor) else weight
                for weight in self._model.state_dict().values()
            ]
            path = Path(self._orders.checkpoints, f"rank-{self._rank}.pt")
            seconds = _UPLOAD_SHARE * job.checkpoint_every * job.device_seconds
            with _RemoteFile(path, seconds) as file:
                torch.save(weights, file)
        dist.barrier()


class _RemoteFile(io.FileIO):
    """A file whose first write takes as long as a large checkpoint's would."""

    def __init__(self, path, seconds):
        super().__init__(path, "w")
        self._seconds = seconds

    def write(self, content):
        time.sleep(self._seconds)
        self._seconds = 0
        return super().write(content)


def _is_due(step, every):
    return every and (step + 1) % every == 0


def _versions(step, changes_per_step):
    """Returns the numbers to call the compiled function with: those that are new, or the last."""
    before = int(step * changes_per_step)
    now = int((step + 1) * changes_per_step)
    return list(range(before + 1, now + 1)) or [now]


def _live_objects(collection_seconds):
    """Returns so many records that a full collection takes about this long."""
    if not collection_seconds:
        return []
    records = []
    count = 100_000
    gc.disable()
    for _ in range(3):  # The time for each record grows as they outgrow the CPU's caches.
        del records[count:]
        records += ([number] for number in range(len(records), count))
        began_at = time.thread_time()
        gc.collect()
        count = round(count * min(3, collection_seconds / (time.thread_time() - began_at)))
    del records[count:]
    records += ([number] for number in range(len(records), count))
    gc.collect()
    gc.enable()
    return records
