"""Runs a job under ticktrace or TraceML as their users do, and reads what each says of it."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.diagnosis.network import INTERFACE, address_of
from benchmarks.diagnosis.scoring import Finding

_JOB_NAME = "train"


class NoReport(Exception):
    """The tracer has said nothing about the job, not even that it is healthy."""


def _inherited():
    """Returns the environment, without what would change the tracer or slow its start."""
    unwanted = ("TICKTRACE_", "TRACEML_", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}


class Ticktrace:
    """ticktrace, with its default settings."""

    name = "ticktrace"
    _COMMAND = (sys.executable, "-m", "ticktrace_cli")

    def adapt(self, job, faults):
        """Returns the job as it is to run, and those of its faults that the tracer supports."""
        return job, faults

    def variables(self, folder, scratch):
        return _inherited() | {
            "TICKTRACE_DIR": str(folder / "ticktrace"),
            "TICKTRACE_RING_DIR": f"{scratch}/rings",
            "TICKTRACE_SPOOL_DIR": f"{scratch}/spool",
        }

    def command(self, job, python, folder):
        script = [python, "-m", "benchmarks.diagnosis.training"]
        return [*self._COMMAND, "run", "--job", _JOB_NAME, "--", *script]

    def findings(self, folder):
        """Returns the findings, worst first."""
        command = [*self._COMMAND, "report", "--job", _JOB_NAME, "--json"]
        variables = _inherited() | {"TICKTRACE_DIR": str(folder / "ticktrace")}
        result = subprocess.run(command, env=variables, capture_output=True, text=True)
        if result.returncode:
            raise NoReport(f"`report` exited with {result.returncode}: {result.stderr[-300:]}")
        report = json.loads(result.stdout)
        if not report["steps"]:
            raise NoReport("the report has no steps")
        return [
            Finding(
                kind=finding["kind"],
                ranks=finding["ranks"],
                summary=finding["summary"],
                cause=finding["cause"],
                hosts=finding["hosts"],
                cost_seconds=finding.get("cost_seconds") or 0,
                seconds_to_limit=finding["evidence"].get("seconds_to_limit"),
            )
            for finding in report["findings"]
        ]

    def causes_for(self, fault_name):
        """Returns the causes that are right for a fault."""
        return {fault_name}


class TraceML:
    """TraceML, on the jobs that it supports: DDP and FSDP on one host."""

    name = "traceml"

    def adapt(self, job, faults):
        if job.parallelism not in ("ddp", "fsdp"):
            return job, []
        supported = [fault for fault in faults if fault.name != "slow_link"]
        return replace(job, hosts=1), supported

    def variables(self, folder, scratch):
        return _inherited() | {"GLOO_SOCKET_IFNAME": INTERFACE}

    def command(self, job, python, folder):
        return [
            Path(python).with_name("traceml"),
            "run",
            f"--nproc-per-node={len(job.ranks)}",
            f"--master-addr={address_of(0)}",
            f"--logs-dir={folder}",
            "--run-name=traceml",
            Path(__file__).with_name("training") / "under_traceml.py",
        ]


TRACERS = {tracer.name: tracer for tracer in (Ticktrace(), TraceML())}
