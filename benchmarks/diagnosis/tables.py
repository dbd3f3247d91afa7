"""Prints the scores, and every miss."""

import statistics

from benchmarks.diagnosis.faults import FAULTS, PARALLELISMS
from benchmarks.diagnosis.records import COSTLY, HEALTHY, LEAKS, MILD, NEGLIGIBLE

_CHECKS = ("has_right_ranks", "has_right_cause", "has_right_amount", "accuses_innocent")
_HEADS = ("jobs", "right ranks", "right cause", "cost within 25%", "innocent named")
_LEAK_HEADS = ("jobs", "right ranks", "found", "time within 25%", "innocent named")
_MIN_JOBS = 60


def describe(record):
    """Says in one line what was run, and what that cost."""
    job = record.job
    text = f"seed {job.seed}, {job.parallelism}, {len(job.ranks)} ranks, {job.hosts} hosts"
    text += f", {job.workers} workers: {record.name}"
    if record.fault:
        text += f" on {list(record.fault.ranks)} from step {record.fault.onset} of {job.steps}"
    if record.failure:
        return f"{text} FAILED: {record.failure}"
    if record.band == LEAKS:
        return f"{text}, {record.seconds_to_limit:.0f} s to the limit"
    if record.fault:
        return f"{text} cost {record.cost_seconds:.2f} s, {record.cost_share:.0%}"
    return f"{text}, {1000 * record.measurement.step_seconds:.0f} ms a step"


def print_scores(verdicts, failures):
    """Prints the misses, the tables, and the runs that could not be scored."""
    bands = {
        band: [verdict for verdict in verdicts if verdict.record.band == band]
        for band in (COSTLY, MILD, NEGLIGIBLE, LEAKS, HEALTHY)
    }
    for band, members in bands.items():
        _print_misses(band, members)
    for band in (COSTLY, MILD, NEGLIGIBLE):
        _print_faults(f"Faults that cost {band}", bands[band])
    if bands[LEAKS]:
        print(f"\n{_line('Leaks', _LEAK_HEADS)}\n{_line('all', _counts(bands[LEAKS]))}")
    print(f"\n{_line('Healthy jobs', ('jobs', 'with a finding'))}")
    for title, members in _groups(bands[HEALTHY]):
        print(_line(title, (len(members), sum(bool(member.findings) for member in members))))
    _print_drift([verdict.record for verdict in verdicts])
    print(f"\nRuns that failed, and are in no table: {len(failures)}")
    for record in failures:
        print(f"  {describe(record)}")


def print_targets(verdicts):
    """Prints each target beside its score."""
    costly = [verdict for verdict in verdicts if verdict.record.band == COSTLY]
    healthy = [verdict for verdict in verdicts if verdict.record.band == HEALTHY]
    if min(len(costly), len(healthy)) < _MIN_JOBS:
        print(
            f"\nThe targets need {_MIN_JOBS} faults that cost {COSTLY}, and as many healthy jobs."
        )
        return
    count, ranks, causes, costs, innocents = _counts(costly)
    alarms = sum(bool(verdict.findings) for verdict in healthy)
    print()
    for title, score, is_met in (
        ("The right ranks first in 95%", f"{ranks / count:.1%}", ranks / count >= 0.95),
        ("The right cause in 85%", f"{causes / count:.1%}", causes / count >= 0.85),
        ("The cost within a quarter", f"{costs} of {count}", costs == count),
        ("An innocent rank named in none", innocents, innocents == 0),
        ("A finding in at most 1 of 60 healthy jobs", alarms, 60 * alarms <= len(healthy)),
    ):
        print(f"{title}: {score}, {'met' if is_met else 'MISSED'}")


def _print_misses(band, verdicts):
    misses = [(verdict, errors) for verdict in verdicts if (errors := _errors_of(verdict))]
    if misses:
        print(f"\nMisses: {band}")
    for verdict, errors in misses:
        print(f"  {describe(verdict.record)}\n    wrong: {', '.join(errors)}")
        for finding in verdict.findings:
            facts = f"{finding.kind} {finding.ranks} {finding.cause} {finding.cost_seconds:.2f} s"
            print(f"    said: {facts}: {finding.summary}")


def _errors_of(verdict):
    if verdict.record.band == HEALTHY:
        return ["a finding"] if verdict.findings else []
    errors = ["an innocent rank"] if verdict.accuses_innocent else []
    if verdict.record.band == NEGLIGIBLE:  # To say nothing of it is right too.
        return errors
    if not verdict.findings:
        return ["no finding"]
    amount = "time to the limit" if verdict.record.band == LEAKS else "cost"
    checks = zip(("ranks", "cause", amount), _CHECKS, strict=False)
    return errors + [title for title, check in checks if not getattr(verdict, check)]


def _print_faults(title, verdicts):
    if verdicts:
        print(f"\n{_line(title, _HEADS)}")
        for name, members in _groups(verdicts):
            print(_line(name, _counts(members)))


def _print_drift(records):
    drifts = [abs(record.drift) for record in records if record.fault and record.fault.onset > 1]
    if drifts:
        print(
            "\nBefore a fault's onset, a job and its twin differ by"
            f" {statistics.median(drifts):.1%} at the median, and by {max(drifts):.1%} at most."
            " The measured costs are no better than that."
        )


def _groups(verdicts):
    """Returns the verdicts by fault, by parallelism, and all together."""
    groups = [(name, [v for v in verdicts if v.record.name == name]) for name in FAULTS]
    for parallelism in PARALLELISMS:
        members = [v for v in verdicts if v.record.job.parallelism == parallelism]
        groups.append((f"in {parallelism}", members))
    return [(title, members) for title, members in groups if members] + [("all", verdicts)]


def _counts(verdicts):
    return len(verdicts), *(sum(getattr(v, check) for v in verdicts) for check in _CHECKS)


def _line(title, cells):
    return f"{title:<26}" + "".join(f"{cell:>17}" for cell in cells)
