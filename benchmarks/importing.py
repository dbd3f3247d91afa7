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
from benchmarks.report import ratios, spread, verdict

_JSON_LOAD = "import json, os, sys; trace = json.load(open(sys.argv[1])); os._exit(0)"
_KERNEL_NAME = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::Functor{}<float>>(int, float)"
)


def write_trace(path, megabytes):
    """Writes a trace as PyTorch's profiler does for a GPU job: a third of it is flow halves.

    Returns how many rows of each kind its import has to store.
    """
    rng = random.Random(0)
    counts = Counter()
    ns = 4_458_676_000_000_000
    launch = 0

    def span(category, name, thread, start, args):
        counts["span"] += 1
        return (
            f'  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", {thread},\n'
            f'    "ts": {start / 1000:.3f}, "dur": {rng.randrange(300, 4000) / 1000},\n'
            f'    "args": {{\n      "External id": {launch}, {args}\n    }}\n  }},\n'
        )

    def half(phase, key, thread, start):
        counts["flow_start" if phase == "s" else "flow_end"] += 1
        return (
            f'  {{\n    "ph": "{phase}", "id": {key}, {thread}, "ts": {start / 1000:.3f},\n'
            '    "cat": "ac2g", "name": "ac2g", "bp": "e"\n  },\n'
        )

    host = '"pid": 2910249, "tid": 2910249'
    device = '"pid": 0, "tid": 7'
    with path.open("w") as file:
        file.write('{\n  "distributedInfo": {"rank": 0},\n  "traceEvents": [\n')
        while file.tell() < megabytes * 1e6:
            key = 2 * launch
            launch += 1
            ns += 40_000
            variant = rng.randrange(60)
            shapes = f'"Input Dims": [[32, {64 * variant}], []], "Input type": ["float", "Scalar"]'
            kernel = f'"device": 0, "stream": 7, "correlation": {key}, "registers per thread": 32,'
            kernel += f' "shared memory": 0, "grid": [{variant}, 1, 1], "block": [128, 1, 1]'
            file.writelines(
                [
                    *(
                        span("cpu_op", f"aten::op{variant + n}", host, ns + 5000 * n, shapes)
                        for n in range(3)
                    ),
                    span("cuda_runtime", "cudaGetDevice", host, ns + 15_000, '"cbid": 203'),
                    half("f", key + 1, host, ns + 15_000),
                    span("cuda_runtime", "cudaLaunchKernel", host, ns + 20_000, '"cbid": 211'),
                    half("f", key, device, ns + 30_000),
                    half("s", key, host, ns + 20_000),
                    span("kernel", _KERNEL_NAME.format(variant), device, ns + 30_000, kernel),
                ]
            )
        file.write('  {"ph": "M", "name": "process_name", "pid": 0, "args": {"name": "GPU"}}\n]}')
    return counts + Counter(flow=launch)


def _import_trace(folder, trace, files):
    """Imports a trace into an emptied folder, and returns the cost."""
    shutil.rmtree(folder, ignore_errors=True)
    variables = processes.environment(folder)
    return processes.run(variables, "import", "--job=j", f"--files={files}", trace)


def _check_store(folder, counts):
    """Counts the rows in another process, as a child's peak memory starts from its parent's."""
    source = (
        "from benchmarks.processes import count_stored;"
        f" assert count_stored('{folder}') == {dict(counts)}"
    )
    subprocess.run([sys.executable, "-c", source], check=True)


def _compare_time(folder, trace, megabytes, runs):
    """Prints the CPU time of an import, with and without trace files, beside `json.load`'s."""
    counts = write_trace(trace, megabytes)
    peer_seconds = []
    seconds_by_files = {"none": [], "chrome": []}
    for _ in range(runs):
        peer = subprocess.Popen([sys.executable, "-c", _JSON_LOAD, trace])
        peer_seconds.append(processes.finish(peer).seconds)
        for files, seconds in seconds_by_files.items():
            seconds.append(_import_trace(folder, trace, files).seconds)
            _check_store(folder, counts)
    print(f"{megabytes:g} MB, {counts.total():,} rows; json.load: {spread(peer_seconds, 1)} s")
    for files, seconds in seconds_by_files.items():
        slowdowns = ratios(seconds, peer_seconds)
        print(
            f"  --files {files}: {spread(seconds, 1)} s, {spread(slowdowns)} times;"
            f" target 3: {verdict(statistics.median(slowdowns) <= 3)}",
            flush=True,
        )


def _measure_memory(folder, trace, megabytes):
    """Prints the peak memory of one import."""
    counts = write_trace(trace, megabytes)
    cost = _import_trace(folder, trace, files="chrome")
    _check_store(folder, counts)
    print(
        f"{megabytes:g} MB, {counts.total():,} rows: {cost.megabytes:.0f} MB in"
        f" {cost.seconds:.0f} s; target 500 MB: {verdict(cost.megabytes < 500)}"
    )


def main():
    """Times the import of one trace, and measures the memory for a larger one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--timed", type=float, default=200, help="megabytes")
    parser.add_argument("--large", type=float, default=2000, help="megabytes; 0 is none")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        trace = Path(scratch, "trace.json")
        folder = Path(scratch, "data")
        _compare_time(folder, trace, options.timed, options.runs)
        if options.large:
            _measure_memory(folder, trace, options.large)


if __name__ == "__main__":
    main()
