"""A real single-node Kafka broker on loopback, for `make kafka` and for the tests."""

import argparse
import base64
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

TOOLS = Path(__file__).resolve().parent.parent / ".tools"
_PROPERTIES = """\
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:{controller}
listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}
advertised.listeners=PLAINTEXT://127.0.0.1:{port}
controller.listener.names=CONTROLLER
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
log.dirs=data
auto.create.topics.enable=false
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
log.cleaner.dedupe.buffer.size=16777216
# Not zero, which would hide a client's faults in joining a group.
group.initial.rebalance.delay.ms=500
"""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def broker(folder: Path, port: int | None = None) -> Iterator[str]:
    """Gives the broker's address once it is up. Its data and its log are in `folder`."""
    if not (TOOLS / "kafka" / "pom.xml").exists():
        raise FileNotFoundError("the broker's jars are missing; run `devtools/install kafka`")
    port, log = port or free_port(), folder / "kafka.log"
    (folder / "server.properties").write_text(_PROPERTIES.format(port=port, controller=free_port()))
    java = ["java", "-Xmx768m", "-XX:TieredStopAtLevel=1", "-cp", f"{TOOLS}/kafka/*"]
    cluster = base64.urlsafe_b64encode(b"t" + uuid.uuid4().bytes[1:]).decode().rstrip("=")
    with log.open("w") as output:
        storage = ["kafka.tools.StorageTool", "format", "-t", cluster, "-c", "server.properties"]
        subprocess.run([*java, *storage], cwd=folder, stdout=output, stderr=output, check=False)
        command = [*java, "kafka.Kafka", "server.properties"]
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while "Kafka Server started" not in log.read_text():
            if process.poll() is not None or time.monotonic() > deadline:
                raise OSError(f"Kafka did not start on port {port}:\n{log.read_text()[-2000:]}")
            time.sleep(0.2)
        yield f"127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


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
