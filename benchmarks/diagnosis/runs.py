"""Runs one job under a tracer, plants its fault at the onset, and measures it."""

import json
import os
import select
import subprocess
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks.diagnosis.cluster import cluster_for
from benchmarks.diagnosis.machine import drop_from_cache
from benchmarks.diagnosis.records import Measurement

_ROOT = Path(__file__).parents[2]
_TIMEOUT_SECONDS = 120
_FIRST_METERED_STEP = 6
_VARIABLES = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONPATH": str(_ROOT)}


class JobFailed(Exception):
    """The job did not run to its end."""


def run_job(job, mechanism, tracer, machine, folder):
    """Runs a job, and returns its measurement. Its trace and its output stay in `folder`."""
    for path in (machine.samples, *machine.tables):
        drop_from_cache(path)
    with (
        tempfile.TemporaryDirectory(prefix="diagnosis-", dir="/dev/shm") as scratch,
        cluster_for(job) as cluster,
        (folder / "output.txt").open("w") as output,
    ):
        progress_path = Path(scratch, "progress")
        os.mkfifo(progress_path)
        orders_path = Path(scratch, "orders.json")
        orders = {
            "job": asdict(job),
            "defect": asdict(mechanism.defect),
            "places": [_place_of(rank, job, cluster, machine) for rank in job.ranks],
            "samples": str(machine.samples),
            "progress": str(progress_path),
            "checkpoints": scratch,
        }
        orders_path.write_text(json.dumps(orders))
        variables = tracer.variables(folder, scratch) | _VARIABLES
        variables["DIAGNOSIS_ORDERS"] = str(orders_path)
        command = ["taskset", "-c", ",".join(map(str, machine.cores))]
        command += tracer.command(job, machine.python, folder)
        # Opened for writing too, so that it never reads as ended.
        with progress_path.open("r+b", buffering=0) as progress:
            _, process = cluster.start(
                "launcher",
                cluster.network.hosts[0].command(*command),
                env=variables,
                cwd=scratch,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            try:
                return _measure(job, mechanism, cluster, _step_ends(progress, process, job.steps))
            except (JobFailed, OSError, subprocess.CalledProcessError) as error:
                lines = (folder / "output.txt").read_text(errors="replace").splitlines()
                errors = [line for line in lines if "Error" in line or "Exception" in line]
                raise JobFailed("; ".join([str(error), *errors[-1:]])) from error


def _place_of(rank, job, cluster, machine):
    container = job.container_of(rank)
    return {
        "network": cluster.network.hosts[job.host_of(rank)].path,
        "member_files": cluster.containers[container].member_files,
        "cores": [machine.cores[job.core_of(rank)]] if job.pinned else machine.cores,
        "table": str(machine.tables[container]),
    }


def _step_ends(progress, process, steps):
    """Yields the time at which each step ends, as it does. Then waits for the job to succeed."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    done = 0
    while done < steps and process.poll() is None and time.monotonic() < deadline:
        while done < steps and select.select([progress], [], [], 0.5)[0]:
            done += 1
            yield float(progress.readline())
    try:
        code = process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        raise JobFailed(f"it took over {_TIMEOUT_SECONDS} s, and ran {done} steps") from None
    if code or done < steps:
        raise JobFailed(f"it exited with {code} after {done} of {steps} steps")


def _measure(job, mechanism, cluster, step_ends):
    ends = []
    last_step = job.steps - 2  # The ranks are still there during the step after it.
    for step, end in enumerate(step_ends):
        ends.append(end)
        # The first step has the start-up in it, which a limit would draw out beyond all measure.
        if step == max(mechanism.onset - 1, 0):
            mechanism.start(cluster)
        if step == _FIRST_METERED_STEP:
            first = _read_meters(job, cluster)
        if step == last_step:
            last = _read_meters(job, cluster)
            memory_bytes = [group.read("memory.usage_in_bytes") for group in cluster.containers]
    steps = last_step - _FIRST_METERED_STEP
    cpu_seconds, link_bytes = (
        [(after - before) / steps for before, after in zip(*readings, strict=True)]
        for readings in zip(first, last, strict=True)
    )
    return Measurement(ends, cpu_seconds, link_bytes, memory_bytes)


def _read_meters(job, cluster):
    cpu_seconds = [group.read("cpuacct.usage") / 1e9 for group in cluster.containers]
    return cpu_seconds, [cluster.network.bytes_of(host) for host in range(job.hosts)]
