"""`python -m benchmarks`: every cost beside its peer and its target, as a table."""

import argparse
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from benchmarks import cluster, files, group, host, pipeline, shipper, span, views
from devtools.broker import broker

# Each part gives the rows of the table. Kafka is started when one first asks for its address.
_PARTS = {
    "span": lambda get_brokers: span.rows(),
    "group": lambda get_brokers: group.rows(),
    "start": lambda get_brokers: host.start_rows(),
    "host": lambda get_brokers: host.rows(get_brokers()),
    "shipper": lambda get_brokers: shipper.rows(get_brokers()),
    "pipeline": lambda get_brokers: pipeline.rows(get_brokers()),
    "cluster": lambda get_brokers: cluster.rows(get_brokers()),
    "sink": lambda get_brokers: cluster.sink_rows(get_brokers()),
    "delay": lambda get_brokers: cluster.delay_rows(get_brokers()),
    "files": lambda get_brokers: files.rows(),
    "views": lambda get_brokers: views.rows(),
}


def main():
    """Runs the chosen parts, and prints each row as soon as it is measured."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(_PARTS)}; by default all")
    chosen = parser.parse_args().parts or list(_PARTS)
    unknown = set(chosen) - _PARTS.keys()
    if unknown:
        parser.error(f"there is no part {unknown.pop()!r}")
    print("Times are CPU time, as median (least to most).\n")
    print("| What | Costs | Result | Target |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        get_brokers = cache(lambda: stack.enter_context(broker(Path(folder))))
        for name in chosen:
            for row in _PARTS[name](get_brokers):
                print(row, flush=True)


main()
