"""Runs a job under ticktrace or TraceML as their users do, and reads what each says of it."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.diagnosis.faults import LEAK
from benchmarks.diagnosis.scoring import Finding, Verdict

_JOB_NAME = "train"
_INPUT = {"INPUT_BOUND", "INPUT_STRAGGLER"}
_COMPUTE = {"COMPUTE_STRAGGLER"}
_TRACEML_CAUSES = {
    "cpu_contention": _COMPUTE | {"HIGH_CPU"},
    "cpu_throttled": _COMPUTE,
    "disk_io": _INPUT,
    "memory_pressure": _COMPUTE | {"HIGH_HOST_MEMORY", "HIGH_PROCESS_RSS"},
    "loader_too_slow": _INPUT,
    "loader_restart": _INPUT,
    "more_work": _COMPUTE,
    "gc": {"RESIDUAL_HEAVY"},
    "recompilation": _COMPUTE,
}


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
        """Returns an environment that keeps the trace in `folder`, and all else in `scratch`."""
        return _inherited() | {
            "TICKTRACE_DIR": str(folder / "ticktrace"),
            "TICKTRACE_RING_DIR": f"{scratch}/rings",
            "TICKTRACE_SPOOL_DIR": f"{scratch}/spool",
        }

    def command(self, job, python, folder):
        """Returns the command that runs the job, traced."""
        script = [python, "-m", "benchmarks.diagnosis.training"]
        return [*self._COMMAND, "run", "--job", _JOB_NAME, "--", *script]

    def _findings(self, folder):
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

    def judge(self, record, folder):
        """Returns the verdict on what today's code says of a run."""
        return Verdict(record, self._findings(folder), right_causes={record.name})


class TraceML:
    """TraceML, on the jobs that it supports: DDP and FSDP on one host.

    It is judged by what it can express. It says in which part of the step the time goes, which
    counts as the cause. It names one rank at most, so any of several culprits will do. It follows
    growth only in a GPU's memory, so it is given no leak.
    """

    name = "traceml"

    def adapt(self, job, faults):
        if job.parallelism not in ("ddp", "fsdp"):
            return job, []
        supported = [fault for fault in faults if fault.name not in ("slow_link", LEAK)]
        return replace(job, hosts=1), supported

    def variables(self, folder, scratch):
        return _inherited() | {"GLOO_SOCKET_IFNAME": "lo"}

    def command(self, job, python, folder):
        return [
            Path(python).with_name("traceml"),
            "run",
            f"--nproc-per-node={len(job.ranks)}",
            f"--logs-dir={folder}",
            "--run-name=traceml",
            Path(__file__).with_name("training") / "under_traceml.py",
        ]

    def judge(self, record, folder):
        path = folder / "traceml" / "final_summary.json"
        if not path.exists():
            raise NoReport(f"TraceML has not written {path.name}")
        summary = json.loads(path.read_text())
        if summary["step_time"]["diagnosis"]["kind"] in ("NO_DATA", "WARMUP"):
            raise NoReport("TraceML's summary has no steps")
        sections = (summary[name]["issues"] for name in ("step_time", "system", "process"))
        issues = [issue for section in sections for issue in section if issue["severity"] != "info"]
        # A timing issue's score is a share of the step. Those of several issues overlap.
        worst = summary["step_time"]["issues"][0]
        cost_seconds = (worst["score"] or 0) * summary["analysis_window"]["duration_s"]
        findings = [
            Finding(
                kind=issue["kind"],
                # The other kinds list their worst rank, but do not blame it.
                ranks=issue["ranks"] if issue["kind"].endswith("STRAGGLER") else [],
                summary=issue["summary"],
                cause=issue["kind"],
                cost_seconds=cost_seconds if issue is worst else 0,
            )
            for issue in issues
        ]
        causes = _TRACEML_CAUSES.get(record.name, set())
        return Verdict(record, findings, causes, one_culprit_will_do=True)


TRACERS = {tracer.name: tracer for tracer in (Ticktrace(), TraceML())}
