"""Wrong and jumping clocks, under real trainers, shippers and workers."""

import struct
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.deployment import eventually, scrape, total
from tests.transport.test_worker import publish
from ticktrace._shared import layout
from ticktrace_shipper.anchors import TickCounter
from ticktrace_shipper.batching import to_batch
from ticktrace_shipper.ring_file import RingFile
from ticktrace_shipper.stream import RingStream

# Each line of input is Python. `timed` is a span with the monotonic clock read on both sides.
PUPPET = """
    import contextlib, sys, time
    @contextlib.contextmanager
    def timed():
        times = [time.monotonic_ns()]
        with ticktrace.span("timed"):
            times.append(time.monotonic_ns())
            yield
            times.append(time.monotonic_ns())
        ticktrace.counter("least", times[2] - times[1])
        ticktrace.counter("most", time.monotonic_ns() - times[0])
    stack = contextlib.ExitStack()
    for line in sys.stdin:
        exec(line)
        print(ticktrace.flush(float(sys.argv[1])), flush=True)
    """
SLACK_NS = 200_000


def tell(puppet, line):
    print(line, file=puppet.stdin, flush=True)
    return puppet.stdout.readline() == "True\n"


def assert_right_durations(deployment, count):
    query = "SELECT name, coalesce(value, duration_ns) AS ns FROM events WHERE name != 'flow'"
    found = [row["ns"] for row in deployment.query(f"{query} ORDER BY stream, index")]
    assert len(found) == 3 * count
    for duration, least, most in zip(found[::3], found[1::3], found[2::3], strict=True):
        assert least - SLACK_NS <= duration <= most + SLACK_NS


class FalseClock:
    def __init__(self, deployment):
        self.file, library = deployment.folder / "shift", deployment.folder / "false_clock.so"
        source = Path(__file__).parents[1] / "support" / "false_clock.c"
        deployment.run(["gcc", "-shared", "-fPIC", source, "-o", library, "-ldl"])
        self.file.write_bytes(bytes(8))
        self.variables = {"LD_PRELOAD": str(library), "FALSE_CLOCK": str(self.file)}

    def set(self, seconds):
        with self.file.open("r+b") as file:
            file.write(struct.pack("l", seconds))


def test_steps_of_the_wall_clock_in_both_directions_change_no_duration_and_lose_no_flow(either):
    either.command("topics", "create", "--partitions", "2")
    clock = FalseClock(either)
    either.environment |= clock.variables
    server = either.worker("serve", "--grace-seconds", "0.2")
    puppet = either.start([*either.script(PUPPET), 60])
    for key, seconds in enumerate([3600, -3600, 0]):
        assert tell(puppet, f"stack.enter_context(timed()); ticktrace.flow_start({key})")
        eventually(
            lambda key=key: total(scrape(server.url), "ticktrace_pair_held_halves") == 2 * key + 1
        )
        clock.set(seconds)
        assert tell(puppet, "time.sleep(0.3)")
        assert tell(puppet, f"ticktrace.flow_end({key}); stack.close()")
    eventually(lambda: total(scrape(server.url), "ticktrace_flow_latency_seconds_count") == 3)
    server.terminate()
    assert server.wait() == 0
    assert_right_durations(either, 3)
    assert either.count("kind = 'flow' AND duration_ns BETWEEN 3e8 AND 1e11") == 3


@pytest.mark.parametrize("seconds", [600, -600])
def test_a_host_that_is_ten_minutes_off_loses_no_flow_in_either_direction(either, seconds):
    either.command("topics", "create", "--partitions", "2")
    server, clock = either.worker("serve", "--grace-seconds", "0.2"), FalseClock(either)
    clock.set(seconds)
    host = clock.variables | {"TICKTRACE_RING_DIR": str(either.folder / "other"), "RANK": "1"}
    host["TICKTRACE_SPOOL_DIR"] = str(either.folder / "other spool")
    right, wrong = (either.start([*either.script(PUPPET), 60], **v) for v in ({}, host))
    for key, (sender, receiver) in enumerate([(right, wrong), (wrong, right)]):
        assert tell(sender, f"with timed(): ticktrace.flow_start({key})")
        assert tell(receiver, f"with timed(): ticktrace.flow_end({key})")
    eventually(lambda: total(scrape(server.url), "ticktrace_flow_latency_seconds_count") == 2)
    assert total(scrape(server.url), "ticktrace_flows_skewed_total") == 1
    server.terminate()
    assert server.wait() == 0
    assert_right_durations(either, 4)
    assert either.count("kind = 'flow' AND abs(duration_ns) BETWEEN 5e11 AND 7e11") == 2


def test_a_counter_that_starts_again_changes_no_duration_and_loses_no_flow(local):
    """The pure-Python writer's counter is a function, which can be set back as a restore does."""
    variables = {"TICKTRACE_WRITER": "python", "TICKTRACE_SHIPPER": "external"}
    puppet = local.start([*local.script(PUPPET), 0], **variables)
    tell(puppet, "stack.enter_context(timed()); ticktrace.flow_start(0)")
    counter = TickCounter(layout.CLOCK_MONOTONIC)
    stream = RingStream(RingFile(*local.rings.glob("*.ring")), counter)
    with closing(local.settings.open_log()) as log:

        def ship():
            publish(log, to_batch([shipment := stream.read()]))
            stream.acknowledge(shipment, 0)

        ship()
        zero, read = time.monotonic_ns(), counter.read
        counter.read = lambda: ((anchor := read())[0] - zero, *anchor[1:])
        tell(puppet, f"ticktrace._fallback.monotonic_ns = lambda: time.monotonic_ns() - {zero}")
        tell(puppet, "with timed(): time.sleep(0.05)")
        ship()
        tell(puppet, "ticktrace.flow_end(0); stack.close()")
        ship()
    local.command("serve", "--drain", "--ring-dir", "none")
    assert_right_durations(local, 2)
    assert local.count("kind = 'flow' AND duration_ns BETWEEN 5e7 AND 1e11") == 1
