"""The replicas of one worker, and what can happen to them."""

import random
import signal
import subprocess
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from devtools.broker import free_port

MOST_REPLICAS = 3


@dataclass(eq=False)
class _Replica:
    process: subprocess.Popen[bytes]
    port: int

    def total(self, metric: str) -> float:
        url = f"http://127.0.0.1:{self.port}/metrics"
        with suppress(OSError), urllib.request.urlopen(url, timeout=2) as response:
            families = text_string_to_metric_families(response.read().decode())
            return sum(s.value for family in families for s in family.samples if s.name == metric)
        return 0.0


class Stage:
    def __init__(
        self, name: str, command: list[str], environment: dict[str, str], logs: Path, progress: str
    ) -> None:
        """`progress` is a counter that rises while the stage does its job."""
        self.name, self._command, self._environment = name, command, environment
        self._log, self._progress = logs / f"{name}.log", progress
        self._replicas: list[_Replica] = []

    def add(self) -> None:
        command = [*self._command, "--metrics-port", str(port := free_port())]
        with self._log.open("a") as log:
            process = subprocess.Popen(command, env=self._environment, stdout=log, stderr=log)
        self._replicas.append(_Replica(process, port))

    def kill(self, chance: random.Random) -> None:
        self._remove(self._busy(chance), signal.SIGKILL)
        self.add()

    def stop(self, chance: random.Random, seconds: float) -> None:
        """It wakes as a zombie, with work in hand that has gone to another."""
        process = self._busy(chance).process
        process.send_signal(signal.SIGSTOP)
        if len(self._replicas) == 1:
            self.add()
        time.sleep(seconds)
        process.send_signal(signal.SIGCONT)

    def rescale(self, chance: random.Random) -> None:
        wanted = chance.choice([n for n in range(1, MOST_REPLICAS + 1) if n != len(self._replicas)])
        while len(self._replicas) < wanted:
            self.add()
        while len(self._replicas) > wanted:
            self._remove(chance.choice(self._replicas), signal.SIGTERM)

    def working(self) -> Callable[[], bool]:
        """A check of whether the stage has made progress since now."""
        before = {replica: replica.total(self._progress) for replica in self._replicas}
        return lambda: any(r.total(self._progress) > count for r, count in before.items())

    def total(self, metric: str) -> float:
        return sum(replica.total(metric) for replica in self._replicas)

    def check_alive(self) -> None:
        for replica in self._replicas:
            if (code := replica.process.poll()) is not None:
                raise RuntimeError(f"{self.name} exited with {code} by itself; see {self._log}")

    def close(self) -> None:
        while self._replicas:
            self._remove(self._replicas[0], signal.SIGKILL)

    def _busy(self, chance: random.Random) -> _Replica:
        """A fault in a standby would prove little."""
        self.check_alive()
        busy = [replica for replica in self._replicas if replica.total(self._progress)]
        return chance.choice(busy or self._replicas)

    def _remove(self, replica: _Replica, how: signal.Signals) -> None:
        """As Kubernetes does it: what a signal has not ended in 30 s is killed."""
        self._replicas.remove(replica)
        replica.process.send_signal(how)
        with suppress(subprocess.TimeoutExpired):
            replica.process.wait(30)
        replica.process.kill()
        replica.process.wait()
