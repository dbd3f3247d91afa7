import json
import os
import socket
import struct
import time
from contextlib import closing

import pytest

from tests.support.deployment import eventually
from tests.support.jobs import Job
from ticktrace_schemas import codec
from ticktrace_schemas.messages import CaptureRequest
from ticktrace_schemas.topics import Topic
from ticktrace_shipper.requests import dyno, foreign_settings
from ticktrace_shipper.requests.config_file import ConfigFileSource
from ticktrace_shipper.ring_file import RingFile
from ticktrace_transport.log import LogEntry

ONCE = [(0, "saved"), (0, "done")]
NPUTRACE = (
    "PROFILE_START_ITERATION=0\nACTIVITIES_LOG_FILE=/etc/x\nACTIVITIES_ITERATIONS=3\n"
    "PROFILE_START_STEP=-1\nPROFILE_ACTIVITIES=CPU,NPU\nPROFILE_PROFILER_LEVEL=Level_none\n"
    "PROFILE_MSPROF_TX=true\nPROFILE_HOST_SYS=None\nPROFILE_EXPORT_TYPE=Text\nbroken=a=b\n"
    "PROFILE_AIC_METRICS=AiCoreNone\nPROFILE_START_ITERATION_ROUNDUP=10\nPROFILE_RANK_LIST=None"
)


def soon(deployment):
    """Two steps that begin in about three seconds."""
    first = RingFile(next(deployment.rings.glob("*.ring"))).last_step() + 150
    return [first, first + 1]


def send(deployment, name, settings, lifetime_ms=600_000):
    streams = [path.stem for path in deployment.rings.glob("*.ring")]
    request = CaptureRequest(name, "train", streams, lifetime_ms, settings)
    with closing(deployment.settings.open_log()) as log:
        log.append([LogEntry(Topic.CONTROL, 0, *codec.encode(Topic.CONTROL, request), b"key")])


@pytest.mark.slow
def test_a_request_runs_once_whatever_restarts_and_never_once_it_has_expired(either):
    either.command("topics", "create", "--partitions=1")
    job = Job(either, 1)
    send(either, "expired", '{"steps": "0-100000", "mstx": true}', lifetime_ms=1)
    send(either, "not JSON", "{")
    shipper, steps = either.worker("ship"), soon(either)
    given = {"steps": steps, "mstx": True, "output_path": "out", "on_trace_ready": "os.abort"}
    send(either, "one", json.dumps(given))
    eventually(lambda: job.answers() == ONCE)

    shipper.kill()
    (mailbox,) = either.rings.glob("*.requests")
    mailbox.unlink()
    either.worker("ship")
    eventually(mailbox.exists)
    job.stop()
    job = Job(either, 1)
    time.sleep(2)
    job.stop()
    either.command("ship", "--drain")
    assert (job.answers(), job.captured()) == (ONCE, {0: steps})
    assert not (either.folder / "out").exists()
    assert not list(either.rings.glob("*.requests"))


@pytest.mark.slow
def test_a_watched_file_starts_one_capture_on_its_ranks_and_none_after_a_restart(local):
    shipper = local.worker("ship", "--profiler-config-dir", local.folder / "config")
    job, path = Job(local), local.folder / "config" / "profiler_config.json"
    eventually(lambda: path.exists() and "stop_step" in path.read_text())
    template = json.loads(path.read_text())
    path.write_text('{\n"start_step": 5,,')
    eventually(lambda: f"{path}: line 2, column 17" in shipper.log.read_text())
    first, last = soon(local)
    wanted = {"start_step": first, "stop_step": str(last), "mstx": True, "rank_list": [0]}
    path.write_text(json.dumps(template | wanted | {"prof_path": "out"}), encoding="utf-8-sig")
    eventually(lambda: job.answers() == ONCE)
    job.stop()

    job = Job(local, TICKTRACE_FIRST_STEP=str(first - 100))
    time.sleep(3)
    job.stop()
    local.command("ship", "--drain")
    assert (job.answers(), job.captured()) == (ONCE, {0: [first, last]})
    assert not (local.folder / "out").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[]", "not a JSON object"),
        ('{"start_step": 5, "stop_step": 3}', "start_step is 5 and stop_step 3"),
        ('{"start_step": "soon"}', "start_step is 'soon', expected a whole number"),
        (" " * 2**21, "at most 1,048,576 bytes"),
        ("[" * 10**5, "recursion"),
        ('{"start_step": 1, "stop_step": 1, "activities": 7}', "activities is '7'"),
    ],
    ids=lambda value: value[:40],
)
def test_a_faulty_file_is_named_with_its_fault_once(tmp_path, caplog, content, cause):
    (path := tmp_path / "profiler_config.json").write_text(content)
    watched = ConfigFileSource(tmp_path)
    watched.poll([])
    watched.poll([])
    (message,) = caplog.messages
    assert (message.startswith(f"{path}: "), cause in message) == (True, True)


def test_the_numbers_of_the_file_and_the_words_of_the_daemon_become_settings(caplog):
    numbers = {"profiler_level": 1, "activities": 2, "export_type": 2, "aic_metrics": 2}
    assert foreign_settings.read_settings("file", numbers).to_request_values() == {
        "profiler_level": "Level1",
        "activities": ["NPU"],
        "export_type": ["text", "db"],
        "aic_metrics": "Memory",
    }
    text = NPUTRACE + "\nPROFILE_REPORT_INPUT_SHAPES=true\nPROFILE_MSTX_DOMAIN_INCLUDE=a, b"
    assert foreign_settings.read_settings("dyno", dyno.parse(text)).to_request_values() == {
        "profiler_level": "LevelNone",
        "mstx": True,
        "record_shapes": True,
        "mstx_domain_include": ["a", "b"],
    }
    assert caplog.messages == []


def assert_three_steps_from_a_tenth(job):
    eventually(lambda: [state for _, state in job.answers()].count("done") == 2)
    job.stop()
    first = job.captured()[0][0]
    steps = [*range(first, first + 3)]
    assert (first % 10, job.captured()) == (0, {0: steps, 1: steps})


@pytest.mark.slow
def test_a_daemon_is_asked_on_behalf_of_each_trainer(local, tmp_path_factory):
    folder, job = tmp_path_factory.mktemp("s"), Job(local)
    local.environment |= {"MSMONITOR_USE_DAEMON": "1", "KINETO_IPC_SOCKET_DIR": str(folder)}
    shipper = local.worker("ship")  # before the daemon
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as daemon:
        daemon.bind(str(folder / "dynolog"))
        daemon.settimeout(60)
        polls = {}
        while len(polls) < 2 or min(polls.values()) < 4:
            datagram, client = daemon.recvfrom(4096)
            size, kind = struct.unpack_from("=Q32s", datagram)
            payload = datagram[40:]
            assert size == len(payload)
            if kind.rstrip(b"\0") == b"ctxt":
                polls[struct.unpack("=iiq", payload)[1]], answer = 0, struct.pack("=i", 1)
            else:
                *_, pid, parent = struct.unpack_from("=iiqii", payload)
                assert parent == os.getpid()
                polls[pid] += 1
                answer = NPUTRACE.encode() * (polls[pid] == 4)
            daemon.sendto(struct.pack("=Q32s", len(answer), kind) + answer, client)
    assert set(polls) == {process.pid for process in job.processes}
    assert_three_steps_from_a_tenth(job)
    assert "dyno" not in shipper.log.read_text()


@pytest.mark.slow
def test_ipc_monitor_is_used_where_it_is_installed(local):
    (local.folder / "IPCMonitor.py").write_text(f"""
class PyDynamicMonitorProxy:
    answers = iter(["", "NPU_MONITOR_START=true\\nACTIVITIES_ITERATIONS=1", "", {NPUTRACE!r}])
    def init_dyno(self, rank): return True
    def poll_dyno(self): return next(self.answers, "")
    def finalize_dyno(self): open("finalized", "w").close()
""")
    job = Job(local)
    local.environment |= {"MSMONITOR_USE_DAEMON": "1", "KINETO_IPC_SOCKET_DIR": str(local.folder)}
    local.worker("ship")
    assert_three_steps_from_a_tenth(job)
    eventually((local.folder / "finalized").exists)


def test_a_list_with_spaces_or_decimal_points_reads_like_a_clean_one():
    found = foreign_settings.read_settings(
        "file", {"rank_list": [0.0, 2.0], "activities": [" CPU "]}
    )
    assert (found.ranks, found.activities) == ([(0, 0), (2, 2)], ["CPU"])
