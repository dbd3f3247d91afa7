"""Runs healthy jobs, plants faults in each, and scores what the tracer says about them all."""

import argparse
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.diagnosis import records, tables
from benchmarks.diagnosis.cluster import STOP_SIGNALS
from benchmarks.diagnosis.faults import FAULTS, PARALLELISMS, draw_case
from benchmarks.diagnosis.machine import Unfit, prepared_machine
from benchmarks.diagnosis.mechanisms import Mechanism, mechanism_of
from benchmarks.diagnosis.records import COSTLY, FAILED, HEALTHY, Record
from benchmarks.diagnosis.runs import JobFailed, run_job
from benchmarks.diagnosis.scoring import Verdict
from benchmarks.diagnosis.tracers import TRACERS, NoReport

_PYTORCH = Path(__file__).parents[2] / ".tools/pytorch/bin/python"
_DEFAULT_COUNT = 60
_MAX_SEEDS_WITHOUT_MATCH = 1000


def _parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.diagnosis", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, help="the first job's; by default a new one, or that of the kept run")
    add(
        "--count",
        type=int,
        help=f"healthy jobs, each with up to two faults; by default {_DEFAULT_COUNT}, and more"
        " until as many faults have cost over 15%%",
    )
    add("--fault", nargs="+", choices=FAULTS, default=FAULTS, help="only these")
    add("--parallelism", nargs="+", choices=PARALLELISMS, default=PARALLELISMS, help="only these")
    add("--tracer", choices=TRACERS, default="ticktrace", help="what to run the jobs under")
    folders = parser.add_mutually_exclusive_group().add_argument
    folders("--keep", type=Path, metavar="FOLDER", help="keep the runs; go on with those there")
    folders("--score", type=Path, metavar="FOLDER", help="score kept runs again, and run no job")
    add("--scratch", default="/var/tmp", metavar="FOLDER", help="on a disk, for 640 MB of data")
    add("--python", type=Path, default=_PYTORCH, help="one that has PyTorch")
    arguments = parser.parse_args()
    if arguments.count is not None and arguments.count < 1:
        parser.error("--count has to be at least 1")
    return arguments


def _cases(arguments, tracer, first_seed):
    """Yields each job that passes the filters, with those of its faults that do."""
    last_match = first_seed
    for seed in itertools.count(first_seed):
        job, faults = tracer.adapt(*draw_case(seed))
        faults = [fault for fault in faults if fault.name in arguments.fault]
        if faults and job.parallelism in arguments.parallelism:
            last_match = seed
            yield job, faults
        elif seed - last_match > _MAX_SEEDS_WITHOUT_MATCH:
            sys.exit(f"No job under {tracer.name} has such a fault with such a parallelism.")


def _run_once(job, fault, twin, tracer, machine, root):
    """Returns a run's record. The job runs unless a kept run of it has succeeded."""
    record = Record(tracer.name, job, fault, twin=twin and twin.measurement)
    folder = records.folder_of(root, tracer.name, job.seed, record.name)
    kept = records.load(folder)
    if kept and not kept.failure:
        if (kept.job, kept.fault) != (job, fault):
            sys.exit(f"{folder} is from another version of the benchmark: keep to a new folder.")
        return kept
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        if twin and twin.failure:
            raise JobFailed("its healthy twin failed")
        mechanism = mechanism_of(job, fault, twin.measurement, machine) if fault else Mechanism()
        measurement = run_job(job, mechanism, tracer, machine, folder)
        record = replace(record, measurement=measurement, leak_bytes=mechanism.defect.leak_bytes)
    except JobFailed as error:
        record = replace(record, failure=str(error))
    record.save(folder)
    print(tables.describe(record), flush=True)
    return record


def _run(arguments, tracer, root):
    """Runs the jobs one after another, with nothing beside them. Returns their records."""
    first_seed = arguments.seed
    if first_seed is None:
        kept_seeds = [record.job.seed for record in _kept(root, tracer)]
        first_seed = min(kept_seeds, default=random.randrange(10**6))
    print(f"Seeds from {first_seed} on, under {tracer.name}.", flush=True)
    count = arguments.count or _DEFAULT_COUNT
    # Few of some faults cost much, so only a run of all kinds waits for enough of those.
    waits_for_costly = not arguments.count and arguments.fault == FAULTS
    results = []
    with prepared_machine(arguments.python.absolute(), arguments.scratch) as machine:
        for job, faults in _cases(arguments, tracer, first_seed):
            twin = _run_once(job, None, None, tracer, machine, root)
            results.append(twin)
            results += [_run_once(job, fault, twin, tracer, machine, root) for fault in faults]
            bands = Counter(record.band for record in results)
            done = min(bands[HEALTHY], bands[COSTLY]) if waits_for_costly else bands[HEALTHY]
            if done >= count or bands[FAILED] >= count:
                return results


def _kept(root, tracer):
    kept = filter(None, map(records.load, (root / tracer.name).glob("*")))
    return sorted(kept, key=lambda record: (record.job.seed, record.name))


def _select(arguments, kept):
    """Returns the kept records that pass the filters."""
    kept = [
        record
        for record in kept
        if record.name in (HEALTHY, *arguments.fault)
        and record.job.parallelism in arguments.parallelism
        and (arguments.seed is None or record.job.seed >= arguments.seed)
    ]
    seeds = sorted({record.job.seed for record in kept})[: arguments.count]
    return [record for record in kept if record.job.seed in seeds]


def _score(results, tracer, root):
    """Reads each run's report, and prints the scores. Returns whether every run has one."""

    def judge(record):
        if record.failure:
            return record
        try:
            folder = records.folder_of(root, tracer.name, record.job.seed, record.name)
            return tracer.judge(record, folder)
        except NoReport as error:
            return replace(record, failure=str(error))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outcomes = list(pool.map(judge, results))
    verdicts = [outcome for outcome in outcomes if isinstance(outcome, Verdict)]
    failures = [outcome for outcome in outcomes if isinstance(outcome, Record)]
    tables.print_scores(verdicts, failures)
    if tracer.name == "ticktrace":
        tables.print_targets(verdicts)
    return not failures


def _stop(number, frame):
    for other in STOP_SIGNALS:  # A second signal must not cut the clean-up short.
        signal.signal(other, signal.SIG_IGN)
    sys.exit(128 + number)


def main():
    """Exits with 1 if a run could not be scored."""
    arguments = _parse_arguments()
    tracer = TRACERS[arguments.tracer]
    for number in STOP_SIGNALS:
        signal.signal(number, _stop)
    with ExitStack() as stack:
        folder = arguments.score or arguments.keep
        root = Path(folder or stack.enter_context(tempfile.TemporaryDirectory())).absolute()
        if arguments.score:
            results = _select(arguments, _kept(root, tracer))
            if not results:
                sys.exit(f"{root} has no such runs under {tracer.name}.")
        else:
            try:
                results = _run(arguments, tracer, root)
            except Unfit as error:
                sys.exit(f"This machine cannot run the benchmark: {error}.")
        sys.exit(0 if _score(results, tracer, root) else 1)


if __name__ == "__main__":
    main()
