"""Real Kafka brokers on loopback, for `make kafka`, the tests and the drill."""

import argparse
import base64
import random
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

TOOLS = Path(__file__).resolve().parent.parent / ".tools"
_JAVA = [
    "java",
    "-Xmx768m",
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-cp",
    f"{TOOLS}/kafka/*",
]
_PROPERTIES = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "log.dirs": "data",
    "auto.create.topics.enable": "false",
    "offsets.topic.num.partitions": 3,
    "log.cleaner.dedupe.buffer.size": 16 << 20,
    # Not zero, which would hide a client's faults in joining a group.
    "group.initial.rebalance.delay.ms": 500,
}
_MOST_CLAIMS = 300
_claims: deque[socket.socket] = deque()


def free_port() -> int:
    """Below the ephemeral range, so that no connection takes it while its server is down.

    A socket named after it keeps this function in other processes from choosing it meanwhile.
    """
    while True:
        port, claim = random.SystemRandom().randrange(15_000, 32_000), socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0ticktrace-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        if len(_claims) > _MOST_CLAIMS:
            _claims.popleft().close()
        return port


class Cluster:
    """Each node's data and log are in a folder of its own below `folder`."""

    def __init__(
        self,
        folder: Path,
        nodes: int = 1,
        port: int | None = None,
        listeners: Mapping[str, str] = {},
        properties: Mapping[str, object] = {},
    ) -> None:
        """`listeners` are further names, with their security protocols."""
        if not (TOOLS / "kafka" / "pom.xml").exists():
            raise FileNotFoundError("the broker's jars are missing; run `devtools/install kafka`")
        protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **listeners}
        self.nodes = range(nodes)
        self._ports = [{name: free_port() for name in protocols} for _ in self.nodes]
        self._ports[0]["PLAINTEXT"] = port or free_port()
        self._folders = [folder / f"kafka-{node}" for node in self.nodes]
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        voters = (f"{n}@127.0.0.1:{ports['CONTROLLER']}" for n, ports in enumerate(self._ports))
        shared = _PROPERTIES | {
            "controller.quorum.voters": ",".join(voters),
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "offsets.topic.replication.factor": nodes,
            **properties,
        }
        cluster = base64.urlsafe_b64encode(b"t" + uuid.uuid4().bytes[1:]).decode().rstrip("=")
        for node, (home, ports) in enumerate(zip(self._folders, self._ports, strict=True)):
            urls = ",".join(f"{name}://127.0.0.1:{number}" for name, number in ports.items())
            own = shared | {"node.id": node, "listeners": urls, "advertised.listeners": urls}
            home.mkdir(parents=True)
            (home / "server.properties").write_text("".join(f"{k}={v}\n" for k, v in own.items()))
            storage = "kafka.tools.StorageTool", "format", "-t", cluster, "-c", "server.properties"
            self._java(node, *storage).wait()

    def address(self, listener: str = "PLAINTEXT") -> str:
        return ",".join(f"127.0.0.1:{ports[listener]}" for ports in self._ports)

    def start(self) -> None:
        """Starts the nodes that are down, and returns when they are up."""
        down = [node for node in self.nodes if node not in self._processes]
        for node in down:
            self._processes[node] = self._java(node, "kafka.Kafka", "server.properties")
        deadline = time.monotonic() + 180
        for node in down:
            log = self._folders[node] / "kafka.log"
            while "Kafka Server started" not in log.read_text():
                if self._processes[node].poll() is not None or time.monotonic() > deadline:
                    raise OSError(f"Kafka did not start; {log} ends:\n{log.read_text()[-2000:]}")
                time.sleep(0.2)

    def stop(self, node: int, how: signal.Signals = signal.SIGKILL) -> None:
        process = self._processes.pop(node)
        process.send_signal(how)
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        process.kill()
        process.wait()

    def close(self) -> None:
        for node in list(self._processes):
            self.stop(node)

    def _java(self, node: int, *arguments: str) -> subprocess.Popen[bytes]:
        home = self._folders[node]
        with (home / "kafka.log").open("w") as log:
            return subprocess.Popen([*_JAVA, *arguments], cwd=home, stdout=log, stderr=log)


@contextmanager
def broker(folder: Path, port: int | None = None) -> Iterator[str]:
    """One node. Gives its address once it is up."""
    with closing(Cluster(folder, port=port)) as cluster:
        cluster.start()
        yield cluster.address()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=9092)
    port = parser.parse_args().port
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="ticktrace-kafka-") as folder,
        broker(Path(folder), port) as address,
    ):
        print("Kafka is up. Ctrl-C stops it and deletes its data. In another terminal:\n")
        print(
            f"  export TICKTRACE_BROKERS={address}\n  .venv/bin/ticktrace topics create", flush=True
        )
        signal.pause()


if __name__ == "__main__":
    main()
