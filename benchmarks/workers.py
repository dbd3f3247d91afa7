"""The workers of today's ticktrace and of the last release, with the chart's default settings."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import yaml

from benchmarks import processes, release_records
from ticktrace_schemas import codec
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.topics import Topic

_CHART = Path(__file__).parent.parent / "deploy" / "helm" / "ticktrace"
_VALUES = yaml.safe_load((_CHART / "values.yaml").read_text())
PARTITIONS = _VALUES["topics"]["partitions"]
GRACE_SECONDS = _VALUES["pair"]["graceSeconds"]
TRACE_FILES = _VALUES["traceSink"]["files"]
SCRAPE_INTERVAL_SECONDS = int(_VALUES["podMonitor"]["interval"].removesuffix("s"))

_CONVERT = ("process", "convert")
_PAIR = (
    "process",
    "pair",
    f"--grace-seconds={GRACE_SECONDS}",
    f"--window-seconds={_VALUES['pair']['windowSeconds']}",
    f"--max-halves={_VALUES['pair']['maxHalves']}",
)
_TRACES = (
    "sink",
    "traces",
    f"--files={TRACE_FILES}",
    f"--roll-seconds={_VALUES['traceSink']['rollSeconds']}",
    f"--retention={_VALUES['store']['retention']}",
)
_PROMETHEUS = ("sink", "prometheus")


class Worker(NamedTuple):
    """A worker's command, and the topics that its events come from and go to."""

    arguments: tuple[str, ...]
    reads: list[Topic]
    writes: list[Topic]
    delay_seconds: float = 0  # for which it holds back what it has read


class Version(NamedTuple):
    """One version of ticktrace."""

    name: str
    python: Path
    encode: Callable[[Batch], list[bytes]]  # a raw batch, as its shipper would
    workers: dict[str, Worker]  # by stage, each after those that it reads from

    def command(self, *arguments):
        """Returns the command line of one of its commands."""
        return [self.python, "-m", "ticktrace_cli", *arguments]

    def run(self, variables, *arguments):
        """Runs one of its commands, which has to succeed."""
        command = self.command(*arguments)
        subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=True)


TODAY = Version(
    "today",
    Path(sys.executable),
    partial(codec.encode, Topic.RAW),
    {
        "convert": Worker(_CONVERT, [Topic.RAW], [Topic.HALVES, Topic.TIMELINE]),
        "pair": Worker(_PAIR, [Topic.HALVES], [Topic.TIMELINE], GRACE_SECONDS),
        "summarize": Worker(("process", "summarize"), [Topic.TIMELINE], [Topic.STEPS]),
        "traces": Worker(_TRACES, [Topic.TIMELINE, Topic.STEPS], []),
        "prometheus": Worker(_PROMETHEUS, [Topic.STEPS], []),
    },
)
RELEASE = Version(
    "the last release",
    processes.python_of("release"),
    release_records.encode,
    {
        "convert": Worker(_CONVERT, [Topic.RAW], [Topic.HALVES, Topic.TIMELINE]),
        "pair": Worker(_PAIR, [Topic.HALVES], [Topic.TIMELINE], GRACE_SECONDS),
        "traces": Worker(_TRACES, [Topic.TIMELINE], []),
        "prometheus": Worker(_PROMETHEUS, [Topic.TIMELINE], []),
    },
)
