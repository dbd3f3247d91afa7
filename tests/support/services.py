"""Real servers on loopback, other than the plain broker."""

import json
import subprocess
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress

import s3fs

from devtools.broker import free_port
from tests.support.deployment import eventually

S3_KEY, S3_SECRET = "ticktrace", "s3-s3cr3t"


@contextmanager
def seaweedfs(program, folder):
    """Gives the variables that lead an S3 client to it. It has `bucket`, and `open` for anyone."""
    user = {"name": "test", "credentials": [{"accessKey": S3_KEY, "secretKey": S3_SECRET}]}
    anyone = {"name": "anonymous", "actions": ["Read:open", "Write:open", "List:open"]}
    identities = [user | {"actions": ["Admin"]}, anyone]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    (folder / "credentials").write_text(
        f"[default]\naws_access_key_id={S3_KEY}\naws_secret_access_key={S3_SECRET}\n"
    )
    parts = ("master", "volume", "filer", "s3")
    ports = {f"-{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    command = [program, "server", "-dir=.", "-ip=127.0.0.1", "-s3", "-s3.config=s3.json"]
    command += ["-s3.port.iceberg=0", "-master.telemetry=false", "-master.volumeSizeLimitMB=200"]
    command += ["-master.peers=none", "-volume.max=50", "-filer.localSocket=filer.sock"]
    command += ["-s3.localSocket=s3.sock", *(f"{flag}={port}" for flag, port in ports.items())]
    url = f"http://127.0.0.1:{ports['-s3.port']}"

    def takes_files():
        client = s3fs.S3FileSystem(key=S3_KEY, secret=S3_SECRET, endpoint_url=url)
        try:
            for bucket in ("bucket", "open"):
                client.makedirs(bucket, exist_ok=True)
            return client.pipe_file("bucket/ready", b"yes")
        except Exception:
            return False

    with (folder / "weed.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        eventually(takes_files, 120)
        yield {
            "AWS_ENDPOINT_URL": url,
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "credentials"),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
    finally:
        process.kill()
        process.wait()


def certificate(folder, name, authority=None, password=None):
    """Writes NAME.pem and NAME.key, for 127.0.0.1. Without an authority it is one itself."""
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-days", "2"]
    command += ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
    command += ["-passout", f"pass:{password}"] if password else ["-nodes"]
    if authority:
        command += ["-CA", f"{authority}.pem", "-CAkey", f"{authority}.key"]
        command += [
            "-addext",
            "subjectAltName=IP:127.0.0.1",
            "-addext",
            "basicConstraints=CA:FALSE",
        ]
    else:
        command += ["-addext", "keyUsage=keyCertSign"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def start_prometheus(deployment, program, workers, rule_files=()):
    targets = [worker.url.removeprefix("http://") for worker in workers]
    scraping = {"job_name": "ticktrace", "static_configs": [{"targets": targets}]}
    intervals = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config = {"global": intervals, "scrape_configs": [scraping], "rule_files": [*rule_files]}
    (deployment.folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    deployment.start([program, *flags, f"--web.listen-address={address}"])
    return lambda expression: [value for _, value in ask_prometheus(address, expression)]


def ask_prometheus(address, expression):
    """Each series' labels and value. There are none while it starts, or if the query is wrong."""
    url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
    with suppress(OSError), urllib.request.urlopen(url) as response:
        return [(s["metric"], float(s["value"][1])) for s in json.load(response)["data"]["result"]]
    return []
