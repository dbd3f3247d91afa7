"""Kubernetes sees only the container's first process, which has to outlive the shipper."""

import resource

import psutil

from tests.support.deployment import TICKTRACE, eventually
from ticktrace._shared import ring_folder

SIDECAR = [*TICKTRACE, "ship", "--sidecar"]


def shipper_of(deployment, sidecar):
    eventually(lambda: deployment.rings.exists() and ring_folder.has_shipper(str(deployment.rings)))
    return eventually(lambda: psutil.Process(sidecar.pid).children())[0]


def test_a_killed_shipper_is_replaced_inside_the_container_and_nothing_is_lost(local):
    local.environment["TICKTRACE_SHIPPER"] = "external"
    sidecar = local.start(SIDECAR)
    shipper_of(local, sidecar).kill()
    script = local.script("ticktrace.mark('m'); print(ticktrace.flush(60))")
    assert (local.run(script).stdout, sidecar.poll()) == ("True\n", None)

    last = shipper_of(local, sidecar)
    last.suspend()
    local.run(local.script("ticktrace.mark('m')"))
    sidecar.terminate()
    last.kill()
    assert (sidecar.wait(60), list(local.rings.glob("*.ring"))) == (0, [])
    local.command("serve", "--drain")
    assert local.count() == 2


def test_the_shipper_runs_out_of_memory_before_its_container_does(local, unshare):
    limit = 512 << 20
    container = f"mount -t tmpfs none /sys/fs/cgroup && echo {limit} > /sys/fs/cgroup/memory.max"
    sidecar = local.start(
        [*unshare, "--mount", "sh", "-c", f'{container} && exec "$@"', "sh", *SIDECAR]
    )
    most, _ = shipper_of(local, sidecar).rlimit(resource.RLIMIT_DATA)
    assert 0.75 * limit < most < limit
    script = local.script("ticktrace.mark('m'); print(ticktrace.flush(60))")
    assert local.run(script, TICKTRACE_SHIPPER="external").stdout == "True\n"
