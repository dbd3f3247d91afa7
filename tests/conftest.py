import os
import shutil
import signal
import subprocess
import uuid
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from devtools.broker import TOOLS, broker
from devtools.s3 import seaweedfs
from tests.support.charts import Helm
from tests.support.deployment import Deployment
from tests.support.traces import Perfetto

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# A shell starts a background job with SIGINT ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Many images set this. It hides output that is never flushed, or that cannot be.
os.environ.pop("PYTHONUNBUFFERED", None)


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing")
    return found


@pytest.fixture(scope="session")
def brokers(tmp_path_factory):
    require((TOOLS / "kafka").exists(), "Kafka (devtools/install kafka)")
    with broker(tmp_path_factory.mktemp("kafka")) as address:
        yield address


def program(name, tool):
    path = f"{TOOLS / 'bin'}:{os.environ['PATH']}"
    return require(shutil.which(name, path=path), f"{name} (devtools/install {tool})")


@pytest.fixture(scope="session")
def prometheus_program():
    return program("prometheus", "prometheus")


@pytest.fixture(scope="session")
def helm():
    return Helm(program("helm", "kubernetes"))


@pytest.fixture(scope="session")
def browser():
    """Chromium, which can reach loopback alone."""
    from playwright.sync_api import sync_playwright

    flags = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    path = program("chromium", "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with seaweedfs(program("weed", "s3"), tmp_path_factory.mktemp("s3")) as variables:
        yield variables


@pytest.fixture(scope="session")
def unshare():
    command = ["unshare", "--map-root-user"]
    tried = shutil.which("unshare") and subprocess.run([*command, "--mount", "true"])
    require(tried and tried.returncode == 0, "the right to make namespaces")
    return command


@pytest.fixture(scope="session")
def real_traces():
    return Path(require(os.environ.get("TICKTRACE_TEST_DATA"), "TICKTRACE_TEST_DATA"), "traces")


@pytest.fixture(scope="session")
def perfetto():
    return Perfetto(require(os.environ.get("TICKTRACE_TEST_PERFETTO"), "TICKTRACE_TEST_PERFETTO"))


@pytest.fixture(scope="session")
def pythons():
    """The interpreters that the producer supports, oldest first: on the PATH, or pyenv's."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"), "versions")
    found = {}
    for minor in range(9, 20):
        name = f"python3.{minor}"
        for path in filter(None, [shutil.which(name), *pyenv.glob(f"*/bin/{name}")]):
            if subprocess.run([path, "-V"], capture_output=True).returncode == 0:
                found[minor] = path
    require(found and min(found) < 12 <= max(found), "a Python before 3.12, or one from 3.12 on,")
    return list(found.values())


@pytest.fixture(autouse=True)
def no_hidden_diagnosis_error(request, caplog):
    """A rule that raises finds nothing, which a test of a healthy job would take for a pass."""
    yield
    errors = [each for each in caplog.get_records("call") if each.name == "ticktrace.diagnosis"]
    if not request.node.get_closest_marker("breaks_diagnosis"):
        assert errors == []


@pytest.fixture
def local(tmp_path):
    """ticktrace on the embedded log, in a folder of its own."""
    with closing(Deployment(tmp_path)) as deployment:
        yield deployment


@pytest.fixture
def on_kafka(tmp_path, brokers):
    """ticktrace on the real broker, with topics of its own that are not created yet."""
    with closing(Deployment(tmp_path, brokers, f"t{uuid.uuid4().hex[:8]}")) as deployment:
        yield deployment


@pytest.fixture(params=["local", pytest.param("on_kafka", marks=pytest.mark.slow)])
def either(request):
    """Each of the two logs. On Kafka, workers take seconds to join their groups."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["c", "python"])
def trainer(request, local):
    """`local` with each of the two writers, and with no shipper but the test."""
    local.environment |= {"TICKTRACE_WRITER": request.param, "TICKTRACE_SHIPPER": "external"}
    return local
