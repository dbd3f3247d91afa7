"""ticktrace's commands as processes, with what each of them cost."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from devtools.broker import TOOLS


class Cost(NamedTuple):
    megabytes: float  # the peak of resident memory
    seconds: float  # of CPU


def environment(folder, **settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("TICKTRACE_")}
    settings = {
        "host_seconds": 0,
        "hooks_off": "gc",
        **settings,
        "dir": folder,
        "spool_dir": f"{folder}/spool",
    }
    return inherited | {f"TICKTRACE_{name.upper()}": str(v) for name, v in settings.items()}


def start(variables, *arguments):
    command = [sys.executable, "-m", "ticktrace_cli", *arguments]
    return subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL)


def finish(process):
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, process.args
    return Cost(usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime)


def run(variables, *arguments):
    return finish(start(variables, *arguments))


def stored(folder):
    """The number of rows of each kind, with nothing left out as a repeat."""
    query = f"SELECT kind, count(*) FROM '{folder}/store/events/*/*.parquet' GROUP BY kind"
    import duckdb  # Not before: a child's peak memory starts from its parent's.

    return dict(duckdb.sql(query).fetchall())


def output(variables, *arguments):
    command = [sys.executable, "-m", "ticktrace_cli", *map(str, arguments)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def peer(tool, script):
    """The command that runs one of `benchmarks/peers` in the Python of this tool."""
    return [TOOLS / tool / "bin" / "python", Path(__file__).with_name("peers") / f"{script}.py"]


def cpu_seconds(process):
    times = psutil.Process(process.pid).cpu_times()
    return times.user + times.system


def cores(workers, seconds, windows):
    """How many these processes use together, in each of some windows."""
    found = []
    for _ in range(windows):
        began, before = time.monotonic(), sum(map(cpu_seconds, workers))
        time.sleep(seconds)
        found.append((sum(map(cpu_seconds, workers)) - before) / (time.monotonic() - began))
    return found


def remove_rings(variables):
    shutil.rmtree(variables["TICKTRACE_RING_DIR"])
