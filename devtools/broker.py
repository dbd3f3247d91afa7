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
_START_SECONDS = 180
_STOP_SECONDS = 60
_MAX_PORT_CLAIMS = 300
_port_claims: deque[socket.socket] = deque()


def free_port() -> int:
    """Returns a port on loopback that nothing uses.

    It is below the ephemeral range, so that no connection takes it while its server is down. A
    socket named after it keeps this function in other processes from choosing it meanwhile.
    """
    while True:
        port = random.SystemRandom().randrange(15_000, 32_000)
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0ticktrace-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
            continue
        _port_claims.append(claim)
        if len(_port_claims) > _MAX_PORT_CLAIMS:
            _port_claims.popleft().close()
        return port


class KafkaCluster:
    """Kafka nodes that can be stopped and started. Each keeps its files in a folder of `folder`.

    `listeners` has further listeners' security protocols, by name. `port` is the first node's.
    `proxies` has the port that clients are sent to, for a listener that is behind a proxy.
    """

    def __init__(
        self,
        folder: Path,
        nodes: int = 1,
        port: int | None = None,
        listeners: Mapping[str, str] = {},
        properties: Mapping[str, object] = {},
        proxies: Mapping[str, int] = {},
    ) -> None:
        if not (TOOLS / "kafka" / "pom.xml").exists():
            raise FileNotFoundError("the broker's jars are missing; run `devtools/install kafka`")
        protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **listeners}
        self.nodes = range(nodes)
        self._proxies = proxies
        self._ports = [{name: free_port() for name in protocols} for _ in self.nodes]
        self._ports[0]["PLAINTEXT"] = port or free_port()
        self._folders = [folder / f"kafka-{node}" for node in self.nodes]
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

        voters = [f"{node}@127.0.0.1:{self._ports[node]['CONTROLLER']}" for node in self.nodes]
        protocol_map = [f"{name}:{protocol}" for name, protocol in protocols.items()]
        shared_properties = _PROPERTIES | {
            "controller.quorum.voters": ",".join(voters),
            "listener.security.protocol.map": ",".join(protocol_map),
            "offsets.topic.replication.factor": nodes,
            **properties,
        }
        # The fixed first byte keeps the id from starting with "-", which would be read as a flag.
        id_bytes = b"t" + uuid.uuid4().bytes[1:]
        cluster_id = base64.urlsafe_b64encode(id_bytes).decode().rstrip("=")
        for node in self.nodes:
            self._format_node(node, cluster_id, shared_properties)

    def address(self, listener: str = "PLAINTEXT") -> str:
        """Returns the bootstrap servers of a listener, joined by commas."""
        return ",".join(f"127.0.0.1:{ports[listener]}" for ports in self._ports)

    def start(self) -> None:
        """Starts the nodes that are down, and returns when they are up."""
        down = [node for node in self.nodes if node not in self._processes]
        for node in down:
            self._processes[node] = self._java(node, "kafka.Kafka", "server.properties")
        deadline = time.monotonic() + _START_SECONDS
        for node in down:
            log = self._folders[node] / "kafka.log"
            while "Kafka Server started" not in log.read_text():
                if self._processes[node].poll() is not None or time.monotonic() > deadline:
                    raise OSError(f"Kafka did not start; {log} ends:\n{log.read_text()[-2000:]}")
                time.sleep(0.2)

    def stop(self, node: int, stop_signal: signal.Signals = signal.SIGKILL) -> None:
        """Signals a node, and kills it if that has not ended it in time."""
        process = self._processes.pop(node)
        process.send_signal(stop_signal)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        process.kill()
        process.wait()

    def close(self) -> None:
        """Kills every node that is up."""
        for node in list(self._processes):
            self.stop(node)

    def _format_node(self, node: int, cluster_id: str, shared: Mapping[str, object]) -> None:
        """Writes a node's properties, and formats its storage."""
        properties = {
            **shared,
            "node.id": node,
            "listeners": _urls(self._ports[node]),
            "advertised.listeners": _urls({**self._ports[node], **self._proxies}),
        }
        lines = [f"{key}={value}\n" for key, value in properties.items()]
        self._folders[node].mkdir(parents=True)
        (self._folders[node] / "server.properties").write_text("".join(lines))
        flags = ["-t", cluster_id, "-c", "server.properties"]
        self._java(node, "kafka.tools.StorageTool", "format", *flags).wait()

    def _java(self, node: int, *arguments: str) -> subprocess.Popen[bytes]:
        home = self._folders[node]
        with (home / "kafka.log").open("w") as log:
            return subprocess.Popen([*_JAVA, *arguments], cwd=home, stdout=log, stderr=log)


def _urls(ports: Mapping[str, int]) -> str:
    return ",".join(f"{name}://127.0.0.1:{port}" for name, port in ports.items())


@contextmanager
def broker(folder: Path, port: int | None = None) -> Iterator[str]:
    """Runs a cluster of one node for the block, and yields its address once it is up."""
    with closing(KafkaCluster(folder, port=port)) as cluster:
        cluster.start()
        yield cluster.address()


def main() -> None:
    """Runs a broker until it is interrupted."""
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
        print(f"  export TICKTRACE_BROKERS={address}")
        print("  .venv/bin/ticktrace topics create", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
