"""Runs a command traced. Whatever goes wrong with its trace, the command runs as it would have.

This process only waits for the command. All the tracing is done by a fork of it, the *tracer*,
which may fail, hang or be killed without changing the exit code.
"""

import multiprocessing
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import psutil

from ticktrace._shared import process_identity, ring_folder, slurm_step
from ticktrace_cli import console
from ticktrace_cli.run import slurm
from ticktrace_cli.run.forwarding import SignalForwarder, survive_group_signals
from ticktrace_cli.run.summary import summarise
from ticktrace_cli.run.tracer import NOT_STORED, TracePlan, trace
from ticktrace_cli.workers import children
from ticktrace_cli.workers.wiring import RollingFormat
from ticktrace_settings.settings import HOOK_PATH, Settings

_MAX_START_SECONDS = 10  # for the tracer to choose the log
_MAX_STALL_SECONDS = 20
_MAX_STORING_SECONDS = 300
_SECONDS_AFTER_SIGNAL = 3
_SECONDS_AFTER_SLURMS_SIGNAL = 10  # It may reach a task just after a peer's end has ended that.
_PROGRESS_CPU_SECONDS = 2  # A tracer that only waits takes far less in _MAX_STALL_SECONDS.

_Afterwards = Callable[[int, SignalForwarder], None]  # It takes the command's exit code.


class RunOutcome(NamedTuple):
    """How a traced command has ended."""

    code: int  # the command's
    is_traced: bool  # The tracer has done all its work.


def new_run_id() -> str:
    """An id for a run. The command's processes record it, and `--attempt` takes it."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def run_and_report(
    settings: Settings,
    command: list[str],
    job: str | None,
    files: RollingFormat,
    captures_per_hour: int,
) -> int:
    """Runs the command traced, prints what was found, and returns the command's exit code."""
    slurm.warn_if_badly_placed(settings, command)
    if captures_per_hour and settings.brokers:
        console.warn(["with brokers, --auto-capture counts only on `serve` or `sink prometheus`"])
    run_id = new_run_id()
    plan = TracePlan(
        run_id,
        job,
        files,
        waits_for_store=not settings.brokers,
        on_end=partial(summarise, settings, run_id),
        captures_per_hour=captures_per_hour,
    )
    return launch(settings, command, plan).code


def launch(settings: Settings, command: list[str], plan: TracePlan) -> RunOutcome:
    """Runs the command with a tracer beside it, and waits a limited time for that to finish."""
    try:
        tracer, channel = _start_tracer(settings, plan)
    except OSError as error:
        return RunOutcome(run_untraced(command, error), is_traced=False)
    try:
        with suppress(EOFError, OSError):  # It has said why. The events wait for a later run.
            if channel.poll(_MAX_START_SECONDS):
                settings = channel.recv()
        code = _run(command, _environment(settings, plan), partial(_wait_for, tracer, channel))
    finally:
        tracer.kill()
        channel.close()
    return RunOutcome(code, is_traced=tracer.exitcode == 0)


def run_untraced(command: list[str], cause: Exception) -> int:
    """Says why there is no trace, runs the command with tracing off, and returns its exit code."""
    console.say(f"warning: the command runs untraced: {cause}")
    return _run(command, {**os.environ, "TICKTRACE_DISABLE": "1"}, lambda code, signals: None)


def _start_tracer(settings: Settings, plan: TracePlan) -> tuple[BaseProcess, Connection]:
    """Forks the tracer. Returns it, and this end of the pipe to it."""
    launchers_end, tracers_end = multiprocessing.Pipe()

    def work() -> int:
        survive_group_signals()
        trace(settings, plan, tracers_end)
        return 0

    with closing(tracers_end):
        return children.fork(work, NOT_STORED), launchers_end


def _environment(settings: Settings, plan: TracePlan) -> dict[str, str]:
    environment = settings.environment()
    if plan.job:
        environment["TICKTRACE_JOB"] = plan.job
    paths = HOOK_PATH, environment.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    environment[ring_folder.LAUNCHER_PYTHON_VARIABLE] = sys.executable
    environment[process_identity.RUN_ID_VARIABLE] = plan.run_id
    environment[slurm_step.RUN_STEP_VARIABLE] = slurm_step.step_id()
    # Flows pair within a recorded name, so ranks that have a `run` each must not get one each.
    if not settings.brokers and not process_identity.is_named_by_launcher():
        environment["TICKTRACE_ATTEMPT"] = plan.run_id
    return environment


def _run(command: list[str], environment: dict[str, str], afterwards: _Afterwards) -> int:
    """Returns the exit code as a shell would. No signal ends this process or `afterwards`."""
    with closing(SignalForwarder()) as signals:
        try:
            child = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            console.say(f"cannot run {command[0]}: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126
        signals.forward_until_exit(child)
        code = child.returncode if child.returncode >= 0 else 128 - child.returncode
        afterwards(code, signals)
    return code


def _wait_for(
    tracer: BaseProcess, channel: Connection, code: int, signals: SignalForwarder
) -> None:
    """Tells the tracer of the command's end, and waits while it makes progress, within limits."""
    with suppress(OSError):
        channel.send(code)
    signals.take_stop_request()  # Those so far were for the command.
    began = time.monotonic()
    progress_at = began
    deadline = began + _MAX_STORING_SECONDS
    cpu_seconds = _cpu_seconds(tracer)
    grace_seconds = _SECONDS_AFTER_SLURMS_SIGNAL if slurm_step.step_id() else _SECONDS_AFTER_SIGNAL
    while tracer.exitcode is None:
        now = time.monotonic()
        if _has_reported(channel) or _cpu_seconds(tracer) >= cpu_seconds + _PROGRESS_CPU_SECONDS:
            progress_at = now
            cpu_seconds = _cpu_seconds(tracer)
        if signals.take_stop_request():
            deadline = min(deadline, now + grace_seconds)
        if now - progress_at > _MAX_STALL_SECONDS or now > deadline:
            console.say(
                f"the trace may not be stored: gave up after {now - began:.0f} s."
                " `ticktrace doctor` finds what is stuck, and `ticktrace serve --drain` goes on"
            )
            return
        tracer.join(0.1)
    if tracer.exitcode < 0:
        console.say(f"{NOT_STORED}its workers were killed; run `ticktrace serve --drain`")


def _has_reported(channel: Connection) -> bool:
    has_reported = False
    with suppress(EOFError, OSError):
        while channel.poll():
            channel.recv()
            has_reported = True
    return has_reported


def _cpu_seconds(process: BaseProcess) -> float:
    with suppress(psutil.Error):
        return float(sum(psutil.Process(process.pid).cpu_times()[:2]))
    return 0.0
