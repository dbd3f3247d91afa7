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
from devtools.broker import KafkaCluster

_SPANS_PER_STEP = 500
_STEP_SECONDS = 0.1
_FLOW_STEPS = 50  # from a flow's start to its end
_SHORT_PHASE_SECONDS = 30
_OUTAGE_SECONDS = 600
_KIB_PER_MB = 977


def train():
    """Records steps until standard input closes. Each line of it names the phase that begins.

    It then prints the number of steps, and by phase a span's time as a share of `nullcontext`'s.
    """
    ratios_by_phase = defaultdict(list)
    phase = sys.stdin.readline()
    step = 0
    while phase:
        start = time.perf_counter()
        for _ in range(_SPANS_PER_STEP):
            with nullcontext():
                pass
        middle = time.perf_counter()
        for _ in range(_SPANS_PER_STEP):
            with ticktrace.span("forward"):
                pass
        end = time.perf_counter()
        ratios_by_phase[phase.strip()].append((end - middle) / (middle - start))
        ticktrace.flow_start(step)
        ticktrace.flow_end(step - _FLOW_STEPS)
        step += 1
        readable, _, _ = select.select([sys.stdin], [], [], _STEP_SECONDS)
        if readable:
            phase = sys.stdin.readline()
    medians = {name: statistics.median(ratios) for name, ratios in ratios_by_phase.items()}
    print(json.dumps([step, medians]))


def _peak_megabytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    peak_kib = int(status.split("VmHWM:")[1].split()[0])
    return peak_kib // _KIB_PER_MB


def run_outage(folder, cluster):
    """Takes a job through each phase, prints what it costs, and checks that nothing is lost."""
    variables = processes.environment(
        folder, brokers=cluster.address(), files="none", ring_dir=f"{folder}/rings"
    )
    command = [sys.executable, "-m", "benchmarks.outage", "trainer"]
    job = subprocess.Popen(
        command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )

    def run_phase(name, seconds):
        print(name, file=job.stdin, flush=True)
        time.sleep(seconds)

    def spool_files():
        return list(Path(folder, "spool").rglob("*.spool"))

    def memory_peaks():
        shipper_pid = int(Path(folder, "rings", "shipper.lock").read_text())
        return {"ship": _peak_megabytes(shipper_pid), "serve": _peak_megabytes(workers.pid)}

    run_phase("no broker at the start", _SHORT_PHASE_SECONDS)
    cluster.start()
    processes.run(variables, "topics", "create")
    workers = processes.start(variables, "serve", "--metrics-port=0")
    try:
        run_phase("broker up", _SHORT_PHASE_SECONDS)
        peaks_before = memory_peaks()

        cluster.stop(node=0)
        run_phase("broker away for ten minutes", _OUTAGE_SECONDS)
        spool_bytes = sum(path.stat().st_blocks * 512 for path in spool_files())
        print(f"peak memory before and after the outage: {peaks_before} and {memory_peaks()} MB")

        run_phase("catching up", seconds=0)
        cluster.start()
        restarted_at = time.monotonic()
        while len(spool_files()) > 1:
            time.sleep(0.1)
        catch_up_seconds = time.monotonic() - restarted_at
        print(f"spool: {spool_bytes / 1e6:.1f} MB, sent {catch_up_seconds:.0f} s after the start")
        time.sleep(_SHORT_PHASE_SECONDS)
        steps, ratio_by_phase = json.loads(job.communicate()[0])
    finally:
        job.kill()
        workers.terminate()
    processes.finish(workers)
    processes.run(variables, "serve", "--drain")  # The last flows are still in their grace.

    for phase, ratio in ratio_by_phase.items():
        print(f"{phase}: a span takes {ratio:.2f} of nullcontext")
    counts = processes.count_stored(folder)
    expected = {
        "span": steps * _SPANS_PER_STEP,
        "flow_start": steps,
        "flow_end": steps,
        "flow": steps - _FLOW_STEPS,
    }
    assert counts == expected, counts
    print(f"stored, and none lost or doubled: {counts}")


if __name__ == "__main__":
    if sys.argv[1:]:
        train()
    else:
        with tempfile.TemporaryDirectory() as home, closing(KafkaCluster(Path(home))) as cluster:
            run_outage(home, cluster)
