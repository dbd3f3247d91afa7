"""Runs a ticktrace command in a fork of a Python that has its imports done.

The suites run a thousand commands, and a new interpreter would spend most of their time importing.
Workers, trainers and the shippers that those start are new processes, as ever.
"""

import multiprocessing
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

import ticktrace_cli
from ticktrace_analysis.rules import RULES

_READ_AT_START = ("LD_", "PYTHON", "LC_", "LANG", "TZ")
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    [module.name for module in pkgutil.walk_packages(ticktrace_cli.__path__, "ticktrace_cli.")]
    + ["ticktrace_shipper.shipper", "ticktrace_transport.kafka_log", "ticktrace_transport.embedded"]
    + ["ticktrace_reports.report_text", "ticktrace_reports.top", "ticktrace_web.app"]
    + [f"ticktrace_analysis.rules.{name}" for name in RULES]
    + ["pyarrow.acero", "pytest", "typer._adapters", "typer.rich_utils"]
)


def can_run(environment):
    names = (name for name in {*environment, *os.environ} if name.startswith(_READ_AT_START))
    return all(environment.get(name) == os.environ.get(name) for name in names)


def run(arguments, environment, folder, timeout):
    with tempfile.TemporaryDirectory() as scratch:
        outputs = Path(scratch, "out"), Path(scratch, "err")
        process = _forks.Process(target=_main, args=(arguments, environment, folder, outputs))
        process.start()
        try:
            process.join(timeout)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(arguments, timeout)
        finally:
            process.kill()
        texts = (path.read_text() for path in outputs)
        return subprocess.CompletedProcess(arguments, process.exitcode, *texts)


def _main(arguments, environment, folder, outputs):
    from ticktrace_cli.main import main

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    sys.argv = ["ticktrace", *arguments]
    main()
