"""`python -m devtools.drill`: runs the drill once, and prints its verdict."""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from devtools import drill
from devtools.drill.run import Drill, DrillPlan
from devtools.drill.sabotage import SABOTAGES


def main() -> int:
    """Runs the drill, and returns the exit code: 0 if it has passed."""
    parser = argparse.ArgumentParser(
        "python -m devtools.drill",
        description=drill.__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--brokers", type=int, default=3, help="0 is the embedded log")
    parser.add_argument("--faults", type=int, default=1000, help="at least so many")
    parser.add_argument("--events", type=int, default=10_000_000, help="at least so many")
    parser.add_argument("--events-per-second", type=int, default=20_000, help="of the whole job")
    parser.add_argument("--seed", type=int, default=1, help="of each part's sequence of faults")
    parser.add_argument("--sabotage", choices=list(SABOTAGES), help="break this on purpose")
    plan = DrillPlan(**vars(parser.parse_args()))

    folder = Path(tempfile.mkdtemp(prefix="ticktrace-", suffix="-drill"))
    print(f"{plan}\nIts data and logs are in {folder}, and stay there if it fails.", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    run = Drill(plan, folder)
    verdict = run.run()

    print(", ".join(f"{fault}: {count}" for fault, count in sorted(run.faults.items())))
    counts = {"faults": run.faults.total(), **verdict._asdict()}
    summary = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    print("PASSED:" if verdict.passed else "FAILED:", summary)
    if verdict.passed:
        shutil.rmtree(folder)
    return 0 if verdict.passed else 1


sys.exit(main())
