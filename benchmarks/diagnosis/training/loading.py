"""The data: samples in a file that is never cached, and a table in one that is mapped."""

import mmap
import os
import random
import time
import zlib

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.diagnosis.jobs import PAGE_BYTES, PREFETCH, SAMPLE_BYTES, TABLE_BYTES, TABLE_LOOKUPS


class Samples(Dataset):
    """Reads and decodes a batch. A key is the batch's step, its length, and a sample's number."""

    def __init__(self, rank, orders):
        self._rank = rank
        self._orders = orders
        self._file = os.open(orders.samples, os.O_RDONLY)
        os.posix_fadvise(self._file, 0, 0, os.POSIX_FADV_RANDOM)

    def __getitems__(self, keys):
        step, length, _ = keys[0]
        records = [self._read(sample) for _, _, sample in keys]
        defect = self._orders.defect_at(self._rank, step)
        if defect.decodes_on_cpu:
            done_at = time.thread_time() + defect.decode_seconds
            while time.thread_time() < done_at:
                zlib.compress(records[0][:PAGE_BYTES])
        else:  # The sleep stands in for work on cores that the machine does not have.
            time.sleep(defect.decode_seconds)
        time.sleep(self._orders.job.decode_seconds if step >= 0 else 0)
        width = self._orders.job.width
        arrays = [np.frombuffer(record, np.uint8, length * width) for record in records]
        return [
            torch.from_numpy(array.reshape(length, width) / np.float32(255)) for array in arrays
        ]

    def _read(self, sample):
        """Reads from the disk, as in a data set that is far larger than memory."""
        # Each rank has a part of the file, so that none finds a page which another has just read.
        part_bytes = TABLE_BYTES // 4
        offset = self._rank * part_bytes + sample * SAMPLE_BYTES % part_bytes
        record = os.pread(self._file, SAMPLE_BYTES, offset)
        os.posix_fadvise(self._file, offset, SAMPLE_BYTES, os.POSIX_FADV_DONTNEED)
        return record


class Batches:
    """The keys of an epoch's batches. The ranks of a replica get batches of the same shape."""

    def __init__(self, rank, orders):
        self._rank = rank
        self._orders = orders
        self.steps = range(0)

    def __len__(self):
        return len(self.steps) * self._orders.job.accumulation

    def __iter__(self):
        job = self._orders.job
        for step in self.steps:
            rng = random.Random(f"{job.seed} {job.replica_of(self._rank)} {step}")
            defect = self._orders.defect_at(self._rank, step)
            for _ in range(job.accumulation):
                spread = rng.uniform(-job.length_spread, job.length_spread)
                length = round(job.length * defect.length_factor * (1 + spread))
                size = round(job.batch_size * defect.batch_factor)
                first = rng.randrange(2**20)
                yield [(step, length, first + 7 * place) for place in range(size)]


def training_batches(rank, orders):
    """Yields the batches of every epoch."""
    job = orders.job
    start_seconds = orders.defect_at(rank, 0).worker_start_seconds
    batches = Batches(rank, orders)
    worker_settings = {
        "num_workers": job.workers,
        "prefetch_factor": PREFETCH,
        "persistent_workers": not start_seconds,
        "worker_init_fn": lambda worker: time.sleep(start_seconds if batches.steps.start else 0),
    }
    settings = worker_settings if job.workers else {}
    loader = DataLoader(Samples(rank, orders), batch_sampler=batches, **settings)
    for first in range(0, job.steps, job.epoch_steps):
        batches.steps = range(first, min(first + job.epoch_steps, job.steps))
        yield from loader


def evaluation_loader(rank, orders, length, batches):
    """Returns a loader of a few batches, which need no decoding."""
    size = orders.job.batch_size
    keys = [(-1, length, sample) for sample in range(batches * size)]
    return DataLoader(Samples(rank, orders), batch_size=size, sampler=keys)


class Table:
    """An embedding table in a mapped file. It is read in whole at the start."""

    def __init__(self, path, seed):
        with open(path, "rb") as file:
            pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        # Single pages, so that one lookup which misses is one small read.
        pages.madvise(mmap.MADV_RANDOM)
        for offset in range(0, TABLE_BYTES, 64 * PAGE_BYTES):
            pages.madvise(mmap.MADV_WILLNEED, offset, 64 * PAGE_BYTES)
        self._rows = np.frombuffer(pages, np.uint8).reshape(-1, PAGE_BYTES)
        self._rows[:, 0].sum()
        self._rng = np.random.default_rng(seed)

    def look_up(self, count=TABLE_LOOKUPS):
        return float(self._rows[self._rng.integers(len(self._rows), size=count), 0].mean()) / 255
