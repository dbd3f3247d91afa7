"""ticktrace's commands as processes, with what each of them cost."""

import os
import subprocess
import sys
from typing import NamedTuple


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
