"""Takes plans on standard input, and runs each as a PyTorch job on gloo, traced by the hooks alone.

It prints a line when a job is ready to be diagnosed, and ends the job when it then reads a line.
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

_PHASE_SECONDS = {"data": 0.0, "forward": 0.016, "backward": 0.03, "optimizer": 0.005}
_HICCUP_PROBABILITY = 0.004  # in each phase
_FOREVER_SECONDS = 3600
_SPINNERS_PER_CORE = 4
_fork_context = multiprocessing.get_context("fork")


class Trainer:
    """One rank of a job. It is also its own data set, so that loading a batch can be slow."""

    def __init__(self, plan, rank, fault_has_begun, gc_seconds_per_list):
        self._plan = plan
        self._rank = rank
        self._fault_has_begun = fault_has_begun  # an event that all of the job's processes share
        self._gc_seconds_per_list = gc_seconds_per_list
        self._stage_width = plan.ranks // plan.stages
        self._stage = rank // self._stage_width
        self._delay_seconds = plan.delay_per_step * plan.step_seconds
        self._step = 0
        self._gc_ballast = []

    def __len__(self):
        return self._plan.steps

    def __getitem__(self, step):
        self._run_phase("data", step)
        return torch.full((8,), step / 100)

    def train(self, store_path):
        """Runs every step, in a process group of its own that its loader shares."""
        plan = self._plan
        os.setpgid(0, 0)
        ticktrace.init(plan.job, rank=self._rank, world_size=plan.ranks)
        model, optimizer = self._build_model(store_path)
        if plan.fault == "garbage collection":  # It collects in every second step.
            list_count = round(2 * self._delay_seconds / self._gc_seconds_per_list)
            self._gc_ballast = [[] for _ in range(list_count)]
        for step, batch in enumerate(DataLoader(self, batch_size=None, num_workers=1)):
            self._step = step
            self._run_step(model, optimizer, batch)
        dist.destroy_process_group()

    def _build_model(self, store_path):
        """Joins the other ranks, and returns the model and its optimizer."""
        ranks = self._plan.ranks
        dist.init_process_group("gloo", f"file://{store_path}", rank=self._rank, world_size=ranks)
        stage_groups = [
            dist.new_group(list(range(first, first + self._stage_width)))
            for first in range(0, ranks, self._stage_width)
        ]

        def run_phase(phase):
            self._run_phase(phase, self._step)

        class Layer(nn.Linear):
            def forward(self, batch):
                run_phase("forward")
                result = super().forward(batch)
                result.register_hook(lambda _: run_phase("backward"))
                return result

        class Optimizer(torch.optim.Optimizer):
            def step(self):
                run_phase("optimizer")
                for weight in self.param_groups[0]["params"]:
                    weight.data -= 0.001 * weight.grad

        layers = nn.Sequential(nn.Linear(8, 64), Layer(64, 64), nn.Linear(64, 1))
        model = DistributedDataParallel(
            layers, process_group=stage_groups[self._stage], bucket_cap_mb=1e-3
        )
        return model, Optimizer(model.parameters(), defaults={})

    def _run_step(self, model, optimizer, batch):
        plan = self._plan
        is_culprit_at_onset = self._rank == plan.rank and self._step == plan.onset
        fault = plan.fault if is_culprit_at_onset else None

        optimizer.zero_grad()
        scale = float("nan") if fault == "non-finite value" else 1
        loss = model(batch * scale).square()
        ticktrace.probe("loss", loss)
        if plan.stages > 1:
            self._exchange_with_other_stage()
        loss.backward()
        optimizer.step()

        weight = model.module[0].weight
        if fault == "divergence":
            weight.data[0, 0] += 1e-4
        if plan.fault == "divergence" or plan.seed % 4 == 0:
            ticktrace.probe(f"stage {self._stage}", weight, checksum=True, replicated=True)
        if fault == "lost events":
            for _ in range(400):
                ticktrace.mark("burst", text="x" * 30_000)

    def _exchange_with_other_stage(self):
        peer = (self._rank + self._stage_width) % self._plan.ranks
        tensor = torch.zeros(4096)
        if self._stage == 0:
            dist.send(tensor, peer)
            dist.recv(tensor, peer)
        else:
            dist.recv(tensor, peer)
            dist.send(tensor, peer)

    def _run_phase(self, phase, step):
        """Takes as long as a phase does, with its noise and the plan's fault."""
        rng = random.Random(f"{self._plan.seed} {self._rank} {step} {phase}")
        seconds = _PHASE_SECONDS[phase] * rng.lognormvariate(0, 0.04)
        if rng.random() < _HICCUP_PROBABILITY:
            seconds += rng.uniform(0.005, 0.03)
        time.sleep(seconds + self._inject_fault(phase, step))

    def _inject_fault(self, phase, step):
        """Does what the fault does in this phase, and returns how much longer it has to sleep."""
        plan = self._plan
        has_begun = step >= plan.onset
        is_faulty_phase = has_begun and phase == plan.phase
        is_culprit = self._rank == plan.rank
        slowed_phase = "forward" if plan.phase == "data" else plan.phase
        # A loader works a step ahead, which hides that much of a delay.
        hidden_seconds = plan.step_seconds if phase == "data" else 0
        match plan.fault:
            case "straggler" if is_faulty_phase and is_culprit:
                return self._delay_seconds + hidden_seconds
            case "rotating straggler" if is_faulty_phase and self._has_turn(step):
                return self._delay_seconds
            case "stage imbalance" if self._stage == plan.rank // self._stage_width:
                extra_steps = min(plan.cost / max(0.5 - plan.cost, 0.01), 2)
                return _share_of_compute(phase) * plan.step_seconds * extra_steps
            case "sequence imbalance":
                length = random.Random(f"{plan.seed} {self._rank} {step}").expovariate(1)
                mean_seconds = min(self._delay_seconds / (1.08 - plan.cost), 2 * plan.step_seconds)
                return _share_of_compute(phase) * length * mean_seconds
            case "slowdown" if has_begun and phase == slowed_phase:
                return self._delay_seconds
            case "input starvation" if has_begun and phase == "data":
                return self._delay_seconds + hidden_seconds
            case "CPU saturation" if phase == "forward":
                if has_begun:
                    self._fault_has_begun.set()
                _spin(0.01)
                return 0.02
            case "garbage collection" if has_begun and phase == "forward" and step % 2:
                if self._has_turn(step):
                    gc.collect()
            case "hang" | "death" if is_faulty_phase and is_culprit:
                self._halt()
        return 0

    def _has_turn(self, step):
        """Returns whether this is the rank that a rotating fault has chosen for a step."""
        return self._rank == random.Random(f"{self._plan.seed} {step}").randrange(self._plan.ranks)

    def _halt(self):
        """Kills the trainer, or hangs it: half of the hangs are stopped, and half are asleep."""
        is_loader = torch.utils.data.get_worker_info() is not None
        trainer_pid = os.getppid() if is_loader else os.getpid()
        self._fault_has_begun.set()
        if self._plan.fault == "death":
            os.kill(trainer_pid, signal.SIGKILL)
        elif self._plan.seed % 2:
            os.kill(trainer_pid, signal.SIGSTOP)
        time.sleep(_FOREVER_SECONDS)


def _share_of_compute(phase):
    if phase not in ("forward", "backward"):
        return 0
    return _PHASE_SECONDS[phase] / (_PHASE_SECONDS["forward"] + _PHASE_SECONDS["backward"])


def _spin(cpu_seconds):
    until = time.thread_time() + cpu_seconds
    while time.thread_time() < until:
        pass


def _spin_after(event):
    event.wait()
    _spin(_FOREVER_SECONDS)


def _measure_gc_seconds_per_list():
    lists = [[] for _ in range(500_000)]
    start = time.perf_counter()
    gc.collect()
    return (time.perf_counter() - start) / len(lists)


def _run_job(plan, gc_seconds_per_list):
    fault_has_begun = _fork_context.Event()
    spinners = []
    if plan.fault == "CPU saturation":
        for _ in range(_SPINNERS_PER_CORE * len(os.sched_getaffinity(0))):
            spinners.append(_fork_context.Process(target=_spin_after, args=(fault_has_begun,)))
    with tempfile.TemporaryDirectory() as folder:
        trainers = []
        for rank in range(plan.ranks):
            trainer = Trainer(plan, rank, fault_has_begun, gc_seconds_per_list)
            trainers.append(_fork_context.Process(target=trainer.train, args=(f"{folder}/store",)))
        for process in trainers + spinners:
            process.start()

        if plan.fault in ("hang", "death"):
            fault_has_begun.wait(60)
            time.sleep(12 if plan.fault == "hang" else 1)
        else:
            for process in trainers:
                process.join(120)
        for process in spinners:
            process.kill()
        time.sleep(0.3)
        print("ready", flush=True)

        sys.stdin.readline()
        for process in trainers:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its loader
        for process in trainers + spinners:
            process.join()


def main():
    """Runs a job for each plan, until standard input closes."""
    gc.collect()
    gc.freeze()
    gc_seconds_per_list = _measure_gc_seconds_per_list()
    while line := sys.stdin.readline():
        _run_job(SimpleNamespace(**json.loads(line)), gc_seconds_per_list)


main()
