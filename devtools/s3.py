"""A real S3 service on loopback: SeaweedFS."""

import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import s3fs

from devtools.broker import free_port

KEY = "ticktrace"
SECRET = "s3-s3cr3t"
_MAX_START_SECONDS = 120


@contextmanager
def seaweedfs(program: str | Path, folder: Path) -> Iterator[dict[str, str]]:
    """Gives the variables that lead an S3 client to it. It has `bucket`, and `open` for anyone."""
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    anyone = {"name": "anonymous", "actions": ["Read:open", "Write:open", "List:open"]}
    identities = [user | {"actions": ["Admin"]}, anyone]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    (folder / "credentials").write_text(
        f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n"
    )
    parts = ("master", "volume", "filer", "s3")
    ports = {f"-{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    command = [str(program), "server", "-dir=.", "-ip=127.0.0.1", "-s3", "-s3.config=s3.json"]
    command += ["-s3.port.iceberg=0", "-master.telemetry=false", "-master.volumeSizeLimitMB=200"]
    command += ["-master.peers=none", "-volume.max=50", "-filer.localSocket=filer.sock"]
    command += ["-s3.localSocket=s3.sock", *(f"{flag}={port}" for flag, port in ports.items())]
    url = f"http://127.0.0.1:{ports['-s3.port']}"

    with (folder / "weed.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        _wait_until_it_takes_files(url)
        yield {
            "AWS_ENDPOINT_URL": url,
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "credentials"),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
    finally:
        process.kill()
        process.wait()


def _wait_until_it_takes_files(url: str) -> None:
    client = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=url)
    deadline = time.monotonic() + _MAX_START_SECONDS
    while True:
        try:
            for bucket in ("bucket", "open"):
                client.makedirs(bucket, exist_ok=True)
            client.pipe_file("bucket/ready", b"yes")
            return
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
