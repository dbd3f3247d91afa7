"""Runs each job untraced, traced, and under TraceML, in alternating rounds, and compares them."""

import json
import socket
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks import processes
from benchmarks.hooks import turns
from benchmarks.report import Row, ratios, spread

_LAUNCHES = 9  # A process keeps the speed that its memory's layout gives it.
_ROUNDS = 60
_STEPS_PER_ROUND = 5
_WARM_UP_STEPS = 50
_WARM_UP_ROUNDS = 1100  # of collectives: until every page of the ring has been used
_MIN_EVENTS_PER_STEP = 6
_CALLS_PER_ROUND = 100
# For each kind of all-reduce: its span, and that of its wait.
_EVENTS_PER_CALL = {"synchronous": 1, "asynchronous": 2, "functional": 2}
_PYTHON = Path(processes.python_of("pytorch"))
_TRACED = [*processes.TICKTRACE, "run", "--"]


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _compare(commands, warm_up, requests, min_events, **job_variables):
    """For each request: the first job's median us, and what each of the others adds to that."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        variables = processes.environment(folder, files="none", hooks_off="")
        variables |= processes.PYTORCH_VARIABLES | {"HF_HUB_OFFLINE": "1"} | job_variables
        jobs = [running.enter_context(turns.started(command, variables)) for command in commands]
        for request in warm_up:
            for run_round in jobs:
                run_round(request)
        results = []
        for request in requests:
            rounds = [[run_round(request) for run_round in jobs] for _ in range(_ROUNDS)]
            added = [[us - first for us in others] for first, *others in rounds]
            untraced_us = statistics.median(first for first, *_ in rounds)
            results.append([untraced_us, *map(statistics.median, zip(*added, strict=True))])
        running.close()
        (traced,) = json.loads(processes.output(variables, "jobs", "--json"))
    assert traced["events"] >= min_events, traced
    assert not traced["dropped"], traced
    return results, jobs[-1].log


def _measure_step(with_ddp):
    script = Path(__file__).with_name("trainer_job.py")

    def rendezvous():
        return ["--master-addr=127.0.0.1", f"--master-port={_free_port()}"]

    # TraceML starts its job with torchrun, so the others are started that way too.
    torchrun = [_PYTHON, "-m", "torch.distributed.run"]
    traceml = [_PYTHON.with_name("traceml"), "run", f"--aggregator-port={_free_port()}"]
    launchers = torchrun, [*_TRACED, *torchrun], traceml
    commands = [[*launcher, *rendezvous(), script] for launcher in launchers]
    min_events = _ROUNDS * _STEPS_PER_ROUND * _MIN_EVENTS_PER_STEP
    (result,), traceml_log = _compare(
        commands, [_WARM_UP_STEPS], [_STEPS_PER_ROUND], min_events, WITH_DDP="1" if with_ddp else ""
    )
    assert "Backward" in traceml_log, traceml_log  # It has timed the phases.
    return result


def _measure_collectives():
    job = [_PYTHON, Path(__file__).with_name("collectives_job.py"), str(_CALLS_PER_ROUND)]
    kinds = list(_EVENTS_PER_CALL)
    warm_up = kinds[:1] * _WARM_UP_ROUNDS
    events = _CALLS_PER_ROUND * sum(_EVENTS_PER_CALL[kind] for kind in warm_up + kinds * _ROUNDS)
    results, _ = _compare([job, [*_TRACED, *job]], warm_up, kinds, events)
    return results


def main():
    """Prints a row for a step without DDP and with it, and one for each kind of collective."""
    for job, with_ddp in (("Alone", False), ("Under DDP", True)):
        steps = [_measure_step(with_ddp) for _ in range(_LAUNCHES)]
        untraced_us, ours_us, traceml_us = zip(*steps, strict=True)
        costs = f"{spread(ours_us, 0)} us; {spread(traceml_us, 0)} us"
        title = f"{job}, a step of {statistics.median(untraced_us):,.0f} us; TraceML"
        print(Row(title, costs, ratios(ours_us, traceml_us), "of it", at_most=0.5), flush=True)

    launches = [_measure_collectives() for _ in range(_LAUNCHES)]
    for kind, results in zip(_EVENTS_PER_CALL, zip(*launches, strict=True), strict=True):
        untraced_us, added_us = zip(*results, strict=True)
        costs = f"{spread(untraced_us, 1)} us untraced"
        print(Row(f"An all-reduce, {kind}", costs, list(added_us), "us more", at_most=3))


if __name__ == "__main__":
    main()
