"""`python -m benchmarks.importing`: the CPU time and memory of importing a large trace."""

import argparse
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks import processes
from benchmarks.report import spread, verdict

LOAD = "import json, os, sys; trace = json.load(open(sys.argv[1])); os._exit(0)"
KERNEL = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::Functor{}<float>>(int, float)"
)


def write_trace(path, megabytes):
    """As PyTorch's profiler writes a GPU job: a third of the events are flow halves."""
    chance, counts, ns, launch = random.Random(0), Counter(), 4_458_676_000_000_000, 0

    def span(category, name, where, start, args):
        counts["span"] += 1
        return (
            f'  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", {where},\n'
            f'    "ts": {start / 1000:.3f}, "dur": {chance.randrange(300, 4000) / 1000},\n'
            f'    "args": {{\n      "External id": {launch}, {args}\n    }}\n  }},\n'
        )

    def half(phase, key, where, start):
        counts["flow_start" if phase == "s" else "flow_end"] += 1
        return (
            f'  {{\n    "ph": "{phase}", "id": {key}, {where}, "ts": {start / 1000:.3f},\n'
            '    "cat": "ac2g", "name": "ac2g", "bp": "e"\n  },\n'
        )

    host, device = '"pid": 2910249, "tid": 2910249', '"pid": 0, "tid": 7'
    with path.open("w") as file:
        file.write('{\n  "distributedInfo": {"rank": 0},\n  "traceEvents": [\n')
        while file.tell() < megabytes * 1e6:
            launch, ns, key, kind = launch + 1, ns + 40_000, 2 * launch, chance.randrange(60)
            shapes = f'"Input Dims": [[32, {64 * kind}], []], "Input type": ["float", "Scalar"]'
            kernel = f'"device": 0, "stream": 7, "correlation": {key}, "registers per thread": 32,'
            kernel += f' "shared memory": 0, "grid": [{kind}, 1, 1], "block": [128, 1, 1]'
            file.writelines(
                [
                    *(
                        span("cpu_op", f"aten::op{kind + n}", host, ns + 5000 * n, shapes)
                        for n in range(3)
                    ),
                    span("cuda_runtime", "cudaGetDevice", host, ns + 15_000, '"cbid": 203'),
                    half("f", key + 1, host, ns + 15_000),
                    span("cuda_runtime", "cudaLaunchKernel", host, ns + 20_000, '"cbid": 211'),
                    half("f", key, device, ns + 30_000),
                    half("s", key, host, ns + 20_000),
                    span("kernel", KERNEL.format(kind), device, ns + 30_000, kernel),
                ]
            )
        file.write('  {"ph": "M", "name": "process_name", "pid": 0, "args": {"name": "GPU"}}\n]}')
    return counts + Counter(flow=launch)


def imported(folder, trace, files):
    shutil.rmtree(folder, ignore_errors=True)
    return processes.run(
        processes.environment(folder), "import", "--job=j", f"--files={files}", trace
    )


def check(folder, counts):
    """In a process of its own: a child's peak memory starts from its parent's."""
    source = f"from benchmarks.processes import stored; assert stored('{folder}') == {dict(counts)}"
    subprocess.run([sys.executable, "-c", source], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--timed", type=float, default=200, help="megabytes")
    parser.add_argument("--large", type=float, default=2000, help="megabytes; 0 is none")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        trace, folder = Path(scratch, "trace.json"), Path(scratch, "data")
        counts, seconds = write_trace(trace, given.timed), {"peer": [], "none": [], "chrome": []}
        for _ in range(given.runs):
            peer = subprocess.Popen([sys.executable, "-c", LOAD, trace])
            seconds["peer"].append(processes.finish(peer).seconds)
            for files in ("none", "chrome"):
                seconds[files].append(imported(folder, trace, files).seconds)
                check(folder, counts)
        peers = seconds.pop("peer")
        print(f"{given.timed:g} MB, {counts.total():,} rows; json.load: {spread(peers, 1)} s")
        for files, own in seconds.items():
            ratios = [ours / peer for ours, peer in zip(own, peers, strict=True)]
            print(
                f"  --files {files}: {spread(own, 1)} s, {spread(ratios)} times;"
                f" target 3: {verdict(statistics.median(ratios) <= 3)}",
                flush=True,
            )
        if given.large:
            counts, cost = write_trace(trace, given.large), imported(folder, trace, "chrome")
            check(folder, counts)
            print(
                f"{given.large:g} MB, {counts.total():,} rows: {cost.megabytes:.0f} MB in"
                f" {cost.seconds:.0f} s; target 500 MB: {verdict(cost.megabytes < 500)}"
            )


if __name__ == "__main__":
    main()
