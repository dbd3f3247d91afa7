"""Takes plans on standard input, and runs each as a PyTorch job on gloo, traced by the hooks alone.

The layers sleep, as a host does while its device computes, so that the ranks fit on few cores.
"""

import gc
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import suppress
from types import SimpleNamespace

import torch
import torch._dynamo  # An optimizer imports it, which takes seconds.
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import ticktrace

SECONDS = {"data": 0.0, "forward": 0.016, "backward": 0.03, "optimizer": 0.005}
forks = multiprocessing.get_context("fork")


class Rank:
    def __init__(self, plan, rank, signals):
        self.plan, self.rank, self.signals, self.step = plan, rank, signals, 0
        self.stage = rank * plan.stages // plan.ranks

    def spend(self, phase, step):
        plan, noise = self.plan, random.Random(f"{self.plan.seed} {self.rank} {step} {phase}")
        seconds = SECONDS[phase] * noise.lognormvariate(0, 0.04)
        seconds += (noise.random() < 0.004) * noise.uniform(0.005, 0.03)
        has_begun, extra = step >= plan.onset, plan.extra * plan.step_seconds
        is_place = has_begun and phase == plan.phase
        part = SECONDS[phase] / (SECONDS["forward"] + SECONDS["backward"]) * (phase != "optimizer")
        match plan.fault:
            case "straggler" if is_place and self.rank == plan.rank:
                seconds += extra + plan.step_seconds * (phase == "data")  # A loader works ahead.
            case "rotating straggler" if is_place and self.rank == self.someone(step):
                seconds += extra
            case "stage imbalance" if self.stage == plan.rank * plan.stages // plan.ranks:
                seconds += part * plan.step_seconds * min(plan.cost / max(0.5 - plan.cost, 0.01), 2)
            case "sequence imbalance":
                length = random.Random(f"{plan.seed} {self.rank} {step}").expovariate(1)
                seconds += part * length * min(extra / (1.08 - plan.cost), 2 * plan.step_seconds)
            case "slowdown" if has_begun and phase == plan.phase.replace("data", "forward"):
                seconds += extra
            case "input starvation" if has_begun and phase == "data":
                seconds += extra + plan.step_seconds
            case "CPU saturation" if phase == "forward":
                self.signals.onset.set() if has_begun else None
                spin(0.01)
                seconds += 0.02
            case "garbage collection" if has_begun and phase == "forward" and step % 2:
                if self.rank == self.someone(step):
                    gc.collect()
            case "hang" | "death" if is_place and self.rank == plan.rank:
                self.halt()
        time.sleep(seconds)

    def halt(self):
        trainer = os.getppid() if torch.utils.data.get_worker_info() else os.getpid()
        self.signals.onset.set()
        if self.plan.fault == "death" or self.plan.seed % 2:
            os.kill(trainer, signal.SIGKILL if self.plan.fault == "death" else signal.SIGSTOP)
        time.sleep(3600)

    def someone(self, step):
        return random.Random(f"{self.plan.seed} {step}").randrange(self.plan.ranks)

    def __len__(self):
        return self.plan.steps

    def __getitem__(self, step):
        self.spend("data", step)
        return torch.full((8,), step / 100)

    def train(self, store):
        plan, owner = self.plan, self
        os.setpgid(0, 0)
        ticktrace.init(plan.job, rank=self.rank, world_size=plan.ranks)
        dist.init_process_group("gloo", f"file://{store}", rank=self.rank, world_size=plan.ranks)
        width = plan.ranks // plan.stages
        groups = [dist.new_group([*range(at, at + width)]) for at in range(0, plan.ranks, width)]

        class Layer(nn.Linear):
            def forward(self, batch):
                owner.spend("forward", owner.step)
                (result := super().forward(batch)).register_hook(
                    lambda _: owner.spend("backward", owner.step)
                )
                return result

        class Optimizer(torch.optim.Optimizer):
            def step(self):
                owner.spend("optimizer", owner.step)
                for weight in self.param_groups[0]["params"]:
                    weight.data -= 0.001 * weight.grad

        layers = nn.Sequential(nn.Linear(8, 64), Layer(64, 64), nn.Linear(64, 1))
        model = DistributedDataParallel(
            layers, process_group=groups[self.stage], bucket_cap_mb=1e-3
        )
        optimizer = Optimizer(model.parameters(), {})
        is_garbage = plan.fault == "garbage collection"
        self.kept = [
            []
            for _ in range(
                is_garbage * round(2 * plan.extra * plan.step_seconds / self.signals.list_seconds)
            )
        ]
        for self.step, batch in enumerate(DataLoader(self, None, num_workers=1)):  # noqa: B020
            is_hit = self.rank == plan.rank and self.step == plan.onset
            optimizer.zero_grad()
            loss = model(
                batch * (float("nan") if is_hit and "finite" in plan.fault else 1)
            ).square()
            ticktrace.probe("loss", loss)
            if plan.stages > 1:
                self.exchange(width)
            loss.backward()
            optimizer.step()
            if is_hit and plan.fault == "divergence":
                layers[0].weight.data[0, 0] += 1e-4
            if plan.fault == "divergence" or plan.seed % 4 == 0:
                ticktrace.probe(
                    f"stage {self.stage}", layers[0].weight, checksum=True, replicated=True
                )
            if is_hit and plan.fault == "lost events":
                for _ in range(400):
                    ticktrace.mark("burst", text="x" * 30_000)
        dist.destroy_process_group()

    def exchange(self, width):
        other, tensor = (self.rank + width) % self.plan.ranks, torch.zeros(4096)
        for call in (dist.recv, dist.send)[:: 1 if self.stage else -1]:
            call(tensor, other)


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def burn(signals):
    signals.onset.wait()
    spin(3600)


def seconds_to_collect_a_list():
    kept, start = [[] for _ in range(500_000)], time.perf_counter()
    gc.collect()
    return (time.perf_counter() - start) / len(kept)


def run(plan, list_seconds):
    signals = SimpleNamespace(onset=forks.Event(), list_seconds=list_seconds)
    burners = 4 * len(os.sched_getaffinity(0)) * (plan.fault == "CPU saturation")
    others = [forks.Process(target=burn, args=(signals,)) for _ in range(burners)]
    with tempfile.TemporaryDirectory() as folder:
        ranks = [Rank(plan, rank, signals) for rank in range(plan.ranks)]
        ranks = [forks.Process(target=rank.train, args=(f"{folder}/store",)) for rank in ranks]
        for process in ranks + others:
            process.start()
        if plan.fault in ("hang", "death"):
            signals.onset.wait(60)
            time.sleep(12 if plan.fault == "hang" else 1)
        else:
            for process in ranks:
                process.join(120)
        for process in others:
            process.kill()
        time.sleep(0.3)
        print("ready", flush=True)
        sys.stdin.readline()
        for process in ranks:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its loader
        for process in ranks + others:
            process.join()


def main():
    gc.collect()
    gc.freeze()
    list_seconds = seconds_to_collect_a_list()
    while line := sys.stdin.readline():
        run(SimpleNamespace(**json.loads(line)), list_seconds)


main()
