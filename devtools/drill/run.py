"""One run of the drill: a job, its pipeline, and a thread of faults for each part."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from devtools.broker import Cluster
from devtools.drill import damage, oracle
from devtools.drill.stage import Stage
from devtools.drill.trainer import EVENTS_PER_STEP, RANKS

_HOSTS, _PARTITIONS = 2, 4
_VICTIMS_PACE = 2  # steps a second, of the job whose files are damaged
_SESSION_SECONDS, _RECOVERY_SECONDS = 6, 240
_RECORDS = "ticktrace_worker_records_total"
_WORKERS = {
    "convert": (["process", "convert"], _RECORDS),
    "pair": (["process", "pair", "--window-seconds", "120"], _RECORDS),
    "traces": (["sink", "traces", "--roll-seconds", "3"], "ticktrace_store_rows_total"),
    "prometheus": (["sink", "prometheus"], _RECORDS),
}


@dataclass(frozen=True)
class Plan:
    """The load and the faults go on until there have been this many of both."""

    brokers: int  # 0 is the embedded log
    faults: int
    events: int
    events_per_second: int
    seed: int
    sabotage: str | None = None


class Drill:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self.faults: Counter[str] = Counter()
        self._plan, self._folder, self._over = plan, folder, threading.Event()
        self._store = folder / "store"
        self._damage = damage.Damage(self._store)
        self._began = time.monotonic()
        self._environment = {k: v for k, v in os.environ.items() if "TICKTRACE_" not in k} | {
            "TICKTRACE_DIR": str(folder),
            "TICKTRACE_SHIPPER": "external",
            "TICKTRACE_SESSION_SECONDS": str(_SESSION_SECONDS),
            "TICKTRACE_RING_EVENTS": "500000",  # A stopped shipper must not make the job drop any.
            "TICKTRACE_FILES": "none",
            "TICKTRACE_HOST_SECONDS": "0",  # The oracle knows the trainers' events alone.
            "TICKTRACE_HOOKS_OFF": "gc",
        }
        program = ["devtools.drill.sabotage", plan.sabotage] if plan.sabotage else ["ticktrace_cli"]
        self._ticktrace = [sys.executable, "-m", *program]

    def run(self) -> oracle.Verdict:
        plan = self._plan
        with ExitStack() as stack:
            cluster = None
            if plan.brokers:
                cluster = stack.enter_context(closing(Cluster(self._folder, plan.brokers)))
                cluster.start()
                self._environment["TICKTRACE_BROKERS"] = cluster.address()
            topics = f"--partitions={_PARTITIONS}", f"--replication-factor={plan.brokers or 1}"
            self._command(0, "topics", "create", *topics)
            stages = [stack.enter_context(closing(stage)) for stage in self._stages()]
            for stage in stages:
                stage.add()
            pace = plan.events_per_second / RANKS / EVENTS_PER_STEP
            trainers = [stack.enter_context(self._trainer("drill", n, pace)) for n in range(RANKS)]
            victim = stack.enter_context(self._trainer(damage.JOB, 0, _VICTIMS_PACE))
            self._make_trouble(stages, cluster)
            victims_steps = int(victim.communicate()[0])
            steps = [int(trainer.communicate()[0]) for trainer in trainers]
            self._say("the job has ended")
            for stage in stages:
                stage.check_alive()
                stage.close()
            for host in range(_HOSTS):
                self._command(host, "ship", "--drain")
            self._command(0, "serve", "--drain", "--window-seconds", "120")
        verdict = oracle.judge(self._store, steps)
        return verdict._replace(unexplained=self._damage.unexplained(victims_steps))

    def _stages(self) -> list[Stage]:
        shippers = {f"ship-{host}": (["ship"], _RECORDS, host) for host in range(_HOSTS)}
        every = shippers | {name: (*worker, 0) for name, worker in _WORKERS.items()}
        return [
            Stage(name, self._ticktrace + command, self._on(host), self._folder, progress)
            for name, (command, progress, host) in every.items()
        ]

    def _trainer(self, job: str, rank: int, pace: float) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "devtools.drill.trainer", job, str(rank), str(pace)]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, env=self._on(rank % _HOSTS), stdin=pipe, stdout=pipe)

    def _make_trouble(self, stages: list[Stage], cluster: Cluster | None) -> None:
        plan = self._plan
        end = time.monotonic() + 1 + plan.events / plan.events_per_second
        with ThreadPoolExecutor(len(stages) + 2) as pool:
            troubles = [pool.submit(self._trouble_stage, stage) for stage in stages]
            troubles.append(pool.submit(self._trouble_files))
            if cluster:
                troubles.append(pool.submit(self._trouble_brokers, cluster, stages))
            try:
                while time.monotonic() < end or self.faults.total() < plan.faults:
                    time.sleep(0.2)
                    if any(trouble.done() for trouble in troubles):
                        break
            finally:
                self._over.set()
            for trouble in troubles:
                trouble.result()

    def _trouble_stage(self, stage: Stage) -> None:
        chance = random.Random(f"{self._plan.seed} {stage.name}")
        # Only Kafka gives a stopped worker's partitions to another.
        past_session = _SESSION_SECONDS + 3 if self._plan.brokers else 2
        faults: dict[str, Callable[[], None]] = {
            "kill": lambda: stage.kill(chance),
            "stop": lambda: stage.stop(chance, past_session + chance.uniform(0, 3)),
            "rescale": lambda: stage.rescale(chance),
        }
        while True:
            for name in ["kill", *chance.sample(list(faults), len(faults))]:
                self._await_work(stage)
                if self._over.wait(chance.uniform(0.5, 3)):
                    return
                self._count(name, stage.name)
                faults[name]()

    def _trouble_brokers(self, cluster: Cluster, stages: list[Stage]) -> None:
        chance = random.Random(f"{self._plan.seed} brokers")
        faults = ["kill", "restart", "kill", "restart", "outage"]
        while True:
            for name in chance.sample(faults, len(faults)):
                for stage in stages:
                    self._await_work(stage)
                if self._over.wait(chance.uniform(1, 5)):
                    return
                self._count(name, "broker")
                for node in cluster.nodes if name == "outage" else [chance.choice(cluster.nodes)]:
                    cluster.stop(node, signal.SIGTERM if name == "restart" else signal.SIGKILL)
                time.sleep(chance.uniform(0, 5))
                cluster.start()

    def _trouble_files(self) -> None:
        chance = random.Random(f"{self._plan.seed} files")
        while True:
            for name in chance.sample(list(damage.FAULTS), len(damage.FAULTS)):
                while not self._damage.strike(name):
                    if self._over.wait(0.2):
                        return
                self._count(name, "file")
                if self._over.wait(chance.uniform(2, 10)):
                    return

    def _await_work(self, stage: Stage) -> None:
        """Each fault meets a stage that works, and one that does not recover fails the drill."""
        deadline = time.monotonic() + _RECOVERY_SECONDS
        while not self._over.is_set():
            working = stage.working()
            time.sleep(1)
            if working():
                return
            if time.monotonic() >= deadline:
                raise RuntimeError(f"{stage.name} has made no progress in {_RECOVERY_SECONDS} s")

    def _on(self, host: int) -> dict[str, str]:
        return self._environment | {
            "TICKTRACE_RING_DIR": str(self._folder / f"rings-{host}"),
            "TICKTRACE_SPOOL_DIR": str(self._folder / f"spool-{host}"),
        }

    def _command(self, host: int, *arguments: str) -> None:
        command, nowhere = [*self._ticktrace, *arguments], subprocess.DEVNULL
        subprocess.run(command, env=self._on(host), stdout=nowhere, check=True, timeout=600)

    def _count(self, fault: str, part: str) -> None:
        self.faults[f"{fault} {part.partition('-')[0]}"] += 1
        self._say(f"fault {self.faults.total()}: {fault} {part}")

    def _say(self, message: str) -> None:
        print(f"{time.monotonic() - self._began:6.0f} s  {message}", flush=True)
