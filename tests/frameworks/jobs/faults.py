"""A DDP job with one fault: `faults.py FAULT CULPRIT TIMEOUT_SECONDS [handles-sigterm]`.

Most faults come in step 6. The culprit writes the file `planted` as it commits its fault, and
each rank has its process id in `pid-RANK`.
"""

# ruff: noqa: E402

import os
import sys

FAULT, CULPRIT, TIMEOUT_SECONDS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
if (FAULT, RANK) == ("untraced", CULPRIT):
    os.environ["TICKTRACE_DISABLE"] = "1"
if (FAULT, RANK) == ("oom_kill", CULPRIT):
    with open(f"{os.environ['SMALL_CGROUP']}/cgroup.procs", "w") as members:
        members.write(str(os.getpid()))

import ctypes
import datetime
import pathlib
import re
import signal
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

STEP = 6
BATCH = 4
PREFETCHED = 2  # batches, by a loader's worker
CUDA_OUT_OF_MEMORY = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.11 GiB of"
    " which 1.31 GiB is free. Of the allocated memory 74.20 GiB is allocated by PyTorch, and"
    " 2.87 GiB is reserved by PyTorch but unallocated."
)


def plants(fault):
    if (fault, RANK) != (FAULT, CULPRIT):
        return False
    pathlib.Path("planted").touch()
    return True


def wait_for_lock():
    time.sleep(1000)


def wait_for_file(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.05)


def kill_itself():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_memory():
    return b"x" * (1 << 30)


def fail_in_forward():
    if plants("stuck") or plants("untraced"):
        wait_for_lock()
    if plants("holds_gil"):
        re.match("(a*)*b", "a" * 99)
    if plants("stopped"):
        os.kill(os.getpid(), signal.SIGSTOP)
    if plants("swallowed"):
        raise RuntimeError("a bad batch")
    if plants("exception") or plants("slow_clean_up"):
        raise ValueError("no shard 7 at https://reader:hunter2@data.example/shards")
    if plants("exit_3"):
        sys.exit(3)
    if plants("segfault"):
        ctypes.string_at(0)
    if plants("oom_kill"):
        fill_memory()
    if plants("sigkill"):
        kill_itself()
    if plants("sigterm"):
        os.kill(os.getpid(), signal.SIGTERM)
    if plants("cuda_oom"):
        raise torch.OutOfMemoryError(CUDA_OUT_OF_MEMORY)
    if plants("ecc_error"):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")


def fail_in_backward(gradient):
    if plants("in_backward"):  # Its peers raise the same type in the same line.
        raise RuntimeError("CUDA error: unspecified launch failure")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 8)
        self.norm = nn.BatchNorm1d(8) if FAULT == "lone_evaluation" else nn.Identity()
        self.expert = nn.Linear(8, 8)

    def forward(self, batch, step=None):
        time.sleep(0.02)
        hidden = self.norm(self.body(batch))
        if step == STEP - PREFETCHED and plants("loader_killed"):
            wait_for_lock()
        if step == STEP:
            fail_in_forward()
            hidden.register_hook(fail_in_backward)
            if plants("unused_parameter"):
                return hidden
        return self.expert(hidden)


class Samples(Dataset):
    def __len__(self):
        return BATCH * (STEP if plants("short_dataset") else 2 * STEP)

    def __getitem__(self, index):
        if index == BATCH * STEP:
            if plants("loader_stuck"):
                wait_for_lock()
            if plants("loader_raises"):
                raise FileNotFoundError("shard-7.tar")
            if FAULT.startswith("loader_killed") and RANK == CULPRIT:
                wait_for_file("planted")
                kill_itself()
        return torch.randn(8)


class SlowToSave:
    def __reduce__(self):
        wait_for_lock()


def evaluate(network, batch_count):
    network.eval()
    with torch.no_grad():
        for batch in DataLoader(torch.randn(BATCH * batch_count, 8), BATCH):
            network(batch)
    network.train()


def pass_round(step):
    """The culprit receives first, and so keeps the ring from blocking."""
    receives_first = RANK == CULPRIT and not (step == STEP and plants("send_cycle"))
    if receives_first:
        dist.recv(torch.zeros(1024), (RANK - 1) % RANKS)
    dist.send(torch.ones(1024), (RANK + 1) % RANKS)
    if not receives_first:
        dist.recv(torch.zeros(1024), (RANK - 1) % RANKS)


def pass_along(step):
    """Each rank waits for the one before it, as the stages of a pipeline do."""
    if RANK != CULPRIT:
        dist.recv(torch.zeros(4), (RANK - 1) % RANKS)
    if step == STEP and plants("stuck_stage"):
        wait_for_lock()
    if (RANK + 1) % RANKS != CULPRIT:
        dist.send(torch.ones(4), (RANK + 1) % RANKS)


def use_new_groups():
    pairs = [sorted([first % RANKS, (first + 1) % RANKS]) for first in (CULPRIT, CULPRIT + 1)]
    for pair in pairs[::-1] if plants("group_order") else pairs:
        group = dist.new_group(pair, timeout=timeout)
        if RANK in pair:
            dist.all_reduce(torch.ones(1), group=group)


def after_the_step():
    if plants("leaves"):
        sys.exit(0)
    if plants("slow_checkpoint"):
        torch.save(SlowToSave(), "model.pt")
    if plants("long_evaluation"):
        evaluate(model.module, 50_000)
    if plants("lone_evaluation"):
        evaluate(model, 3)
    if plants("extra_collective"):
        dist.all_reduce(torch.ones(1))
    if FAULT == "other_size":
        dist.all_reduce(torch.ones(64 if plants("other_size") else 32))
    if FAULT == "other_dtype":
        dtype = torch.float64 if plants("other_dtype") else torch.float32
        dist.all_reduce(torch.ones(32, dtype=dtype))
    if plants("skipped_collective"):
        return
    if FAULT == "skipped_collective":
        dist.all_reduce(torch.ones(1))
    if FAULT == "group_order":
        use_new_groups()
    if FAULT not in ("skipped_backward", "unused_parameter"):
        dist.barrier()


def train():
    for step, batch in enumerate(loader):
        loss = model(batch, step).square().mean()
        if FAULT == "send_cycle":
            pass_round(step)
        if FAULT == "stuck_stage":
            pass_along(step)
        if not (step == STEP and plants("skipped_backward")):
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == STEP - 1:
            plants("loader_killed_while_awaited")
        if step == STEP:
            after_the_step()
        if FAULT == "short_dataset" and step == STEP:
            break
    dist.barrier()


if "handles-sigterm" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
pathlib.Path(f"pid-{RANK}").write_text(str(os.getpid()))
torch.optim.SGD([torch.zeros(1)])  # Its imports would take a short timeout's time.
pathlib.Path(f"ready-{RANK}").touch()
for rank in range(RANKS):
    wait_for_file(f"ready-{rank}")

if plants("never_joins"):
    wait_for_lock()
timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
dist.init_process_group("gloo", timeout=timeout)
model = DistributedDataParallel(Model())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(Samples(), BATCH, num_workers=int(FAULT.startswith("loader")))
try:
    train()
except RuntimeError:
    if FAULT != "swallowed":
        raise
finally:
    if FAULT == "slow_clean_up":
        dist.destroy_process_group()
        if RANK == CULPRIT:
            wait_for_lock()
