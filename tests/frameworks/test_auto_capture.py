"""A straggler's finding comes to name the slow code. Its fault takes many times a healthy step."""

import json
import re

import pytest

from tests.frameworks.conftest import TORCH, Framework
from tests.support.deployment import TICKTRACE, eventually

pytestmark = pytest.mark.frameworks

STRAGGLES = """
    def read_the_slow_disk():
        time.sleep(0.2)

    dist.init_process_group("gloo")
    model, optimizer = make()
    if dist.get_rank() == 1:
        model.register_forward_hook(lambda *_: read_the_slow_disk())
    model = DDP(model)
    for batch in batches(10_000):
        train(model, optimizer, batch)
        dist.broadcast(stop := torch.tensor(os.path.exists("stop")), 0)
        if stop: break
    """


def captured(deployment):
    """The finding that has a capture, if there is one yet."""
    if not (list(deployment.store.glob("incidents/*/*.parquet")) and deployment.jobs()):
        return None
    findings = json.loads(deployment.command("report", "--job=train", "--json").stdout)["findings"]
    return next((each for each in findings if "capture" in each["evidence"]), None)


def test_run_captures_the_straggler_once_and_every_view_names_its_frame(pytorch):
    local = pytorch.deployment
    command = pytorch.command(STRAGGLES, ranks=2)
    job = local.start([*TICKTRACE, "run", "--job=train", "--auto-capture", "--", *command])
    try:
        eventually(lambda: job.poll() is not None or captured(local), seconds=240)
        assert job.poll() is None, job.log.read_text()
        live = captured(local)
        top = " ".join(local.command("top").stdout.split())
    finally:
        (local.folder / "stop").touch()
        assert job.wait() == 0
    assert "ticktrace: " not in job.log.read_text()

    stored = captured(local)
    capture = stored["evidence"]["capture"]
    assert (stored["id"], stored["ranks"], capture) == (
        live["id"],
        [1],
        live["evidence"]["capture"],
    )
    assert (capture["rank"], capture["peer"]) == (1, 0)
    slowest = capture["code"][0]
    assert re.fullmatch(r".*train\.py\(\d+\): read_the_slow_disk", slowest["name"])
    assert (slowest["kind"], slowest["self_ms"] >= 199, slowest["peer_self_ms"]) == (
        "frame",
        True,
        0,
    )
    sentence = stored["details"][-1]
    assert "rank 1 spends more of each step than rank 0 in `" in sentence
    assert sentence in top
    assert sentence in " ".join(job.log.read_text().split())

    first, last = capture["steps"]
    sql = "SELECT DISTINCT step FROM events WHERE category = 'cpu_op' AND rank = 1 AND step >= {}"
    assert sorted(row["step"] for row in local.query(sql.format(first))) == [
        *range(first, last + 1)
    ]
    diagnosed = json.loads(
        local.command("report", f"--steps={first}-{last}", "--job=train", "--json").stdout
    )
    assert (diagnosed["steps"], diagnosed["findings"]) == (0, [])


SLOWS = """
    def build_the_mask():
        time.sleep(0.2)

    model, optimizer = make()
    for number, batch in enumerate(batches(10_000)):
        time.sleep(0.005)
        if number >= 60: build_the_mask()
        train(model, optimizer, batch)
        if os.path.exists("stop"): break
    """


def test_serve_on_kafka_says_of_a_slowdown_what_takes_most_time(on_kafka):
    pytorch = Framework(on_kafka, "pytorch", TORCH)
    on_kafka.command("topics", "create", "--partitions", "2")
    on_kafka.environment["TICKTRACE_AUTO_CAPTURE"] = "1"
    on_kafka.worker("serve", "--ring-dir", on_kafka.folder / "none")
    del on_kafka.environment["TICKTRACE_AUTO_CAPTURE"]
    job = on_kafka.start([*TICKTRACE, "run", "--job=train", "--", *pytorch.command(SLOWS)])
    try:
        slowdown = eventually(lambda: captured(on_kafka), seconds=240)
    finally:
        (on_kafka.folder / "stop").touch()
        assert job.wait() == 0
    capture = slowdown["evidence"]["capture"]
    assert (slowdown["kind"], slowdown["ranks"], capture["peer"]) == ("slowdown", [], None)
    assert capture["code"][0]["name"].endswith(": build_the_mask")
    assert slowdown["details"][-1].endswith("so these need not be what has grown.")
