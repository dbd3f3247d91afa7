"""What the report says of three ranks on the simulated GPU, whose hosts run ahead."""

import json
import socket

import pytest

from tests.support.deployment import eventually
from tests.support.gpu_scripts import script

pytestmark = pytest.mark.slow

# Each step computes for 60 ms. Backward hides all of one all-reduce, and none of the other.
LOOP = """
    def slow(seconds, usual, ranks=(1,), since=0):
        return seconds if RANK in ranks and step >= since else usual
    for step in range(40):
        data({data})
        forward(compute({forward}))
        backward({backward}, loss={loss})
        if step == 0: gpu.synchronize(DEVICE)
    gpu.synchronize(DEVICE)
    """
DDP = "bucket(0.03), compute(0.04), bucket(0.005, is_last=True)"
FSDP = "on_side_stream(all_reduce(0.03)), compute(0.04), on_side_stream(all_reduce(0.005)), wait_for_side"  # noqa: E501
USUAL = {"data": 0.001, "forward": 0.02, "backward": DDP, "loss": 1.0}


def start(local, source):
    local.worker("serve")
    local.worker("ship")
    command = local.script(script(source))
    variables = {"WORLD_SIZE": "3", "TICKTRACE_JOB": "gpu", "TICKTRACE_SHIPPER": "external"}
    return [local.start(command, RANK=str(rank), **variables) for rank in range(3)]


def report(local):
    eventually(local.jobs)
    return json.loads(local.command("report", "--job=gpu", "--json").stdout)


def train(local, **changes):
    for process in start(local, LOOP.format(**USUAL | changes)):
        assert process.stdout.read() == "[]\n"
    eventually(lambda: [(job["state"], job["ranks"]) for job in local.jobs()] == [("finished", 3)])
    return report(local)


def brief(found):
    return [(each["kind"], each["ranks"], each["phase"]) for each in found["findings"]]


@pytest.mark.parametrize("backward", [DDP, FSDP], ids=["DDP", "FSDP"])
def test_an_all_reduce_that_backward_hides_takes_nothing_from_that_pass(local, backward):
    found = train(local, backward=backward)
    assert brief(found) == []
    for row in found["by_rank"]:
        ms = row["mean_ms"]
        assert (ms["forward"], ms["backward"]) == pytest.approx((20, 40), rel=0.15), row
        assert ms["transfer"] == pytest.approx(5, abs=1.5), row
        assert ms["overlapped"] > 25, row


@pytest.mark.parametrize("backward", [DDP, FSDP], ids=["DDP", "FSDP"])
@pytest.mark.parametrize(
    ("changes", "finding"),
    [
        ({"forward": "slow(0.07, 0.02)"}, ("straggler", [1], "forward")),
        ({"data": "slow(0.15, 0.001)"}, ("straggler", [1], "data")),
        ({"data": 0.15}, ("input_starvation", [0, 1, 2], "data")),
    ],
    ids=["a slow device", "a slow loader", "slow loaders"],
)
def test_a_fault_is_found_where_it_is(local, backward, changes, finding):
    assert brief(train(local, backward=backward, **changes)) == [finding]


def test_a_wait_for_data_that_the_device_hides_is_no_finding(local):
    assert brief(train(local, data=0.03)) == []


def test_the_first_loss_that_is_not_finite_has_its_rank_and_its_step(local):
    loss = "slow(float('nan'), slow(float('nan'), 1.0, (0, 2), since=26), since=25)"
    (finding,) = train(local, loss=loss)["findings"]
    assert (finding["kind"], finding["ranks"], finding["steps"][0]) == ("non_finite", [1], 25)


@pytest.mark.parametrize(("stuck", "ranks"), [((1,), [1]), ((0, 1, 2), [])], ids=["one", "all"])
def test_ranks_that_are_stuck_in_data_are_no_fault_of_the_network(local, stuck, ranks):
    start(local, LOOP.format(**USUAL | {"data": f"slow(1000, 0.001, {stuck}, since=30)"}))
    (hang,) = eventually(lambda: report(local)["findings"])
    assert (hang["kind"], hang["ranks"], "`data`" in hang["summary"]) == ("hang", ranks, True)
    assert "network" not in hang["advice"]


def first_finding(local, **changes):
    start(local, LOOP.format(**USUAL | changes))
    return eventually(lambda: report(local)["findings"])[0]


def test_a_rank_whose_device_alone_has_not_completed_a_collective_is_named(local):
    hang = first_finding(local, backward="all_reduce(slow(1000, 0.005, since=30)), compute(0.04)")
    assert (hang["kind"], hang["cause"], hang["ranks"]) == ("hang", "device_errors", [1])


def test_where_all_hosts_have_enqueued_and_no_device_completes_only_the_group_is_named(local):
    hang = first_finding(local, forward="slow(1000, 0.02, since=30)")
    assert (hang["kind"], hang["cause"], hang["ranks"]) == ("hang", "unknown", [])
    assert "of the group `world` (ranks 0-2 on " in hang["summary"]
    assert hang["evidence"]["group_hosts"] == [socket.gethostname()]


def test_a_job_that_only_replays_a_graph_goes_on_stepping_and_is_no_hang(local):
    start(
        local,
        """
    forward(compute(0.02)); backward(compute(0.03))
    graph = gpu.CUDAGraph()
    graph.capture_begin(); forward(compute(0.02)); backward(compute(0.03)); graph.capture_end()
    while True: graph.replay()
    """,
    )
    eventually(lambda: report(local)["steps"] > 15 / 0.05)
    found = report(local)
    assert found["state"] == "running"
    assert brief(found) in ([], [("straggler", [], "other")])  # A busy machine holds hosts up.
    assert found["by_rank"][0]["mean_ms"]["graph"] == pytest.approx(50, rel=0.1)
