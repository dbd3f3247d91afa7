"""A job that starts with no broker, gets one, and then loses it for ten minutes."""

import json
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing, nullcontext
from pathlib import Path

import ticktrace
from benchmarks import processes
from devtools.broker import Cluster

SPANS, STEP_SECONDS, FLOW_STEPS = 500, 0.1, 50
SHORT_SECONDS, OUTAGE_SECONDS = 30, 600


def trainer():
    """Each line of input names the phase that begins. The last is answered with the timings."""
    ratios, phase, step = defaultdict(list), sys.stdin.readline(), 0
    while phase:
        times = [time.perf_counter()]
        for _ in range(SPANS):
            with nullcontext():
                pass
        times.append(time.perf_counter())
        for _ in range(SPANS):
            with ticktrace.span("forward"):
                pass
        times.append(time.perf_counter())
        ratios[phase.strip()].append((times[2] - times[1]) / (times[1] - times[0]))
        ticktrace.flow_start(step)
        ticktrace.flow_end(step - FLOW_STEPS)
        step += 1
        if select.select([sys.stdin], [], [], STEP_SECONDS)[0]:
            phase = sys.stdin.readline()
    print(json.dumps([step, {name: statistics.median(found) for name, found in ratios.items()}]))


def main(folder, cluster):
    variables = processes.environment(folder, brokers=cluster.address(), files="none")
    variables["TICKTRACE_RING_DIR"] = f"{folder}/rings"
    command, pipe = [sys.executable, "-m", "benchmarks.outage", "trainer"], subprocess.PIPE
    job = subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, text=True)

    def phase(name, seconds):
        print(name, file=job.stdin, flush=True)
        time.sleep(seconds)

    def spooled():
        return len(list(Path(folder, "spool").rglob("*.spool")))

    def peaks():
        pids = {"ship": Path(folder, "rings", "shipper.lock").read_text(), "serve": workers.pid}
        pages = {name: Path(f"/proc/{int(pid)}/status").read_text() for name, pid in pids.items()}
        return {
            name: int(page.split("VmHWM:")[1].split()[0]) // 977 for name, page in pages.items()
        }

    phase("no broker at the start", SHORT_SECONDS)
    cluster.start()
    processes.run(variables, "topics", "create")
    workers = processes.start(variables, "serve", "--metrics-port=0")
    try:
        phase("broker up", SHORT_SECONDS)
        before = peaks()
        cluster.stop(0)
        phase("broker away for ten minutes", OUTAGE_SECONDS)
        size = sum(path.stat().st_blocks * 512 for path in Path(folder, "spool").rglob("*.spool"))
        print(f"peak memory before and after the outage: {before} and {peaks()} MB")
        phase("catching up", 0)
        cluster.start()
        back = time.monotonic()
        while spooled() > 1:
            time.sleep(0.1)
        print(f"spool: {size / 1e6:.1f} MB, sent {time.monotonic() - back:.0f} s after the start")
        time.sleep(SHORT_SECONDS)
        steps, ratios = json.loads(job.communicate()[0])
    finally:
        job.kill()
        workers.terminate()
    processes.finish(workers)
    processes.run(variables, "serve", "--drain")  # The last flows are still in their grace.
    for name, ratio in ratios.items():
        print(f"{name}: a span takes {ratio:.2f} of nullcontext")
    counts = processes.stored(folder)
    halves = dict.fromkeys(["flow_start", "flow_end"], steps)
    assert counts == {"span": steps * SPANS, "flow": steps - FLOW_STEPS, **halves}, counts
    print(f"stored, and none lost or doubled: {counts}")


if __name__ == "__main__":
    if sys.argv[1:]:
        trainer()
    else:
        with tempfile.TemporaryDirectory() as home, closing(Cluster(Path(home))) as cluster:
            main(home, cluster)
