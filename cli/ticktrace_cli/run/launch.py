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

from ticktrace._shared import process_identity, ring_folder
from ticktrace_cli import console
from ticktrace_cli.run.forwarding import Forwarder, outlast_signals
from ticktrace_cli.run.tracer import NOT_STORED, Plan, trace
from ticktrace_cli.workers import children
from ticktrace_settings.settings import HOOK_PATH, Settings

_START_SECONDS = 10  # for the tracer to choose the log
_STALL_SECONDS = 20
_LONGEST_SECONDS = 300
_SECONDS_AFTER_SIGNAL = 3
_PROGRESS_CPU_SECONDS = 2  # A tracer that only waits takes far less in _STALL_SECONDS.


class Outcome(NamedTuple):
    code: int  # the command's
    is_traced: bool  # The tracer has done all its work.


def new_run_id() -> str:
    """The command's processes record it, and `--attempt` takes it."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def launch(settings: Settings, command: list[str], plan: Plan) -> Outcome:
    try:
        tracer, channel = _start_tracer(settings, plan)
    except OSError as error:
        return Outcome(run_untraced(command, error), False)
    try:
        with suppress(EOFError, OSError):  # It has said why. The events wait for a later run.
            settings = channel.recv() if channel.poll(_START_SECONDS) else settings
        code = _run(command, _environment(settings, plan), partial(_wait_for, tracer, channel))
    finally:
        tracer.kill()
        channel.close()
    return Outcome(code, tracer.exitcode == 0)


def run_untraced(command: list[str], cause: Exception) -> int:
    console.say(f"warning: the command runs untraced: {cause}")
    return _run(command, {**os.environ, "TICKTRACE_DISABLE": "1"}, lambda signals: None)


def _start_tracer(settings: Settings, plan: Plan) -> tuple[BaseProcess, Connection]:
    """It sends the command's settings, is told when that has ended, and then reports progress."""
    ours, its = multiprocessing.Pipe()

    def work() -> int:
        outlast_signals()
        trace(settings, plan, its)
        return 0

    with closing(its):
        return children.fork(work, NOT_STORED), ours


def _environment(settings: Settings, plan: Plan) -> dict[str, str]:
    environment = settings.environment() | ({"TICKTRACE_JOB": plan.job} if plan.job else {})
    paths = HOOK_PATH, environment.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    environment[ring_folder.LAUNCHER_PYTHON] = sys.executable
    environment[process_identity.RUN_ID] = plan.run_id
    # Flows pair within a recorded name, so ranks that have a `run` each must not get one each.
    if not settings.brokers and not process_identity.is_named_by_launcher():
        environment["TICKTRACE_ATTEMPT"] = plan.run_id
    return environment


def _run(
    command: list[str], environment: dict[str, str], afterwards: Callable[[Forwarder], None]
) -> int:
    """Its exit code, as a shell gives it. No signal ends this process until `afterwards` has."""
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        console.say(f"cannot run {command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
    with closing(Forwarder(child)) as signals:
        while child.poll() is None:
            signals.pass_on()
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.1)
        afterwards(signals)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _wait_for(tracer: BaseProcess, channel: Connection, signals: Forwarder) -> None:
    """For as long as it reports progress or computes, and no longer than the limits."""
    with suppress(OSError):
        channel.send(None)
    signals.is_asked_to_end()  # Those so far were for the command.
    began = progress_at = time.monotonic()
    deadline = began + _LONGEST_SECONDS
    cpu_seconds = _cpu_seconds(tracer)
    while tracer.exitcode is None:
        now = time.monotonic()
        if _has_reported(channel) or _cpu_seconds(tracer) >= cpu_seconds + _PROGRESS_CPU_SECONDS:
            progress_at = now
            cpu_seconds = _cpu_seconds(tracer)
        if signals.is_asked_to_end():
            deadline = min(deadline, now + _SECONDS_AFTER_SIGNAL)
        if now - progress_at > _STALL_SECONDS or now > deadline:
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
