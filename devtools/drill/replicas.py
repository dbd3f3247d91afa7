"""The replicas of one worker, and what can happen to them."""

import random
import signal
import subprocess
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from devtools.broker import free_port

_MAX_REPLICAS = 3
_GRACE_SECONDS = 30


@dataclass(eq=False)
class _Replica:
    process: subprocess.Popen[bytes]
    port: int

    def total(self, metric: str) -> float:
        """Returns the sum of a metric's samples, or 0 if the replica does not answer."""
        url = f"http://127.0.0.1:{self.port}/metrics"
        with suppress(OSError), urllib.request.urlopen(url, timeout=2) as response:
            families = text_string_to_metric_families(response.read().decode())
            samples = [sample for family in families for sample in family.samples]
            return sum(sample.value for sample in samples if sample.name == metric)
        return 0.0


class ReplicaSet:
    """The processes that run one command. `progress_metric` rises while they do their job."""

    def __init__(
        self,
        name: str,
        command: list[str],
        environment: dict[str, str],
        log_folder: Path,
        progress_metric: str,
    ) -> None:
        self.name = name
        self._command = command
        self._environment = environment
        self._log = log_folder / f"{name}.log"
        self._progress_metric = progress_metric
        self._replicas: list[_Replica] = []

    def add(self) -> None:
        """Starts one more replica."""
        port = free_port()
        command = [*self._command, "--metrics-port", str(port)]
        with self._log.open("a") as log:
            process = subprocess.Popen(command, env=self._environment, stdout=log, stderr=log)
        self._replicas.append(_Replica(process, port))

    def kill(self, rng: random.Random) -> None:
        """Kills a busy replica, and starts another."""
        self._remove(self._choose_busy(rng), signal.SIGKILL)
        self.add()

    def pause(self, rng: random.Random, seconds: float) -> None:
        """Suspends a busy replica. It wakes with work in hand that has gone to another."""
        process = self._choose_busy(rng).process
        process.send_signal(signal.SIGSTOP)
        if len(self._replicas) == 1:
            self.add()
        time.sleep(seconds)
        process.send_signal(signal.SIGCONT)

    def rescale(self, rng: random.Random) -> None:
        """Starts or terminates replicas until their number is a different, random one."""
        other_sizes = [size for size in range(1, _MAX_REPLICAS + 1) if size != len(self._replicas)]
        wanted = rng.choice(other_sizes)
        while len(self._replicas) < wanted:
            self.add()
        while len(self._replicas) > wanted:
            self._remove(rng.choice(self._replicas), signal.SIGTERM)

    def progresses_within(self, seconds: float) -> bool:
        """Waits, and returns whether any replica has made progress meanwhile."""
        before = {replica: replica.total(self._progress_metric) for replica in self._replicas}
        time.sleep(seconds)
        return any(
            replica.total(self._progress_metric) > count for replica, count in before.items()
        )

    def check_alive(self) -> None:
        """Raises RuntimeError if a replica has exited by itself."""
        for replica in self._replicas:
            code = replica.process.poll()
            if code is not None:
                raise RuntimeError(f"{self.name} exited with {code} by itself; see {self._log}")

    def close(self) -> None:
        """Kills every replica."""
        while self._replicas:
            self._remove(self._replicas[0], signal.SIGKILL)

    def _choose_busy(self, rng: random.Random) -> _Replica:
        """Prefers a replica that has done some work: a fault in a standby would prove little."""
        self.check_alive()
        busy = [replica for replica in self._replicas if replica.total(self._progress_metric)]
        return rng.choice(busy or self._replicas)

    def _remove(self, replica: _Replica, stop_signal: signal.Signals) -> None:
        """Signals a replica, and kills it after a grace period, as Kubernetes does."""
        self._replicas.remove(replica)
        replica.process.send_signal(stop_signal)
        with suppress(subprocess.TimeoutExpired):
            replica.process.wait(_GRACE_SECONDS)
        replica.process.kill()
        replica.process.wait()
