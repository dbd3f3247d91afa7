"""`python -m devtools.drill`: runs the drill once, and prints its verdict."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from devtools import drill
from devtools.drill.run import Drill, DrillPlan
from devtools.drill.sabotage import SABOTAGES
from devtools.s3 import seaweedfs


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
    parser.add_argument("--retention-seconds", type=int, default=60, help="of the job's files")
    parser.add_argument("--s3", action="store_true", help="store on SeaweedFS, not in a folder")
    parser.add_argument("--sabotage", choices=list(SABOTAGES), help="break this on purpose")
    plan = DrillPlan(**vars(parser.parse_args()))

    folder = Path(tempfile.mkdtemp(prefix="ticktrace-", suffix="-drill"))
    print(f"{plan}\nIts data and logs are in {folder}, and stay there if it fails.", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        store = str(folder / "store")
        if plan.s3:
            (folder / "s3").mkdir()
            os.environ |= stack.enter_context(seaweedfs("weed", folder / "s3"))
            store = "s3://bucket/store"
        run = Drill(plan, folder, store)
        verdict = run.run()

    print(", ".join(f"{fault}: {count}" for fault, count in sorted(run.faults.items())))
    counts = {"faults": run.faults.total(), "merges": run.archive.merges}
    counts |= {"expiries": run.archive.expiries, "reads": run.reads.count, **verdict._asdict()}
    summary = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    print("PASSED:" if verdict.passed else "FAILED:", summary)
    if verdict.passed:
        shutil.rmtree(folder)
    return 0 if verdict.passed else 1


sys.exit(main())
