"""`python -m benchmarks`: every cost beside its peer and its target, as a table."""

import argparse
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from benchmarks import cluster, files, host, pipeline, span, views
from devtools.broker import broker

PARTS = {
    "span": lambda kafka: span.rows(),
    "start": lambda kafka: host.start_rows(),
    "host": lambda kafka: host.rows(kafka()),
    "pipeline": lambda kafka: pipeline.rows(kafka()),
    "cluster": lambda kafka: cluster.rows(kafka()),
    "sink": lambda kafka: cluster.sink_rows(kafka()),
    "delay": lambda kafka: cluster.delay_rows(kafka()),
    "files": lambda kafka: files.rows(),
    "views": lambda kafka: views.rows(),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; by default all")
    chosen = parser.parse_args().parts or list(PARTS)
    if unknown := set(chosen) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    print("Times are CPU time, as median (least to most).\n")
    print("| What | Costs | Result | Target |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        kafka = cache(lambda: stack.enter_context(broker(Path(folder))))
        for name in chosen:
            for row in PARTS[name](kafka):
                print(row, flush=True)


main()
