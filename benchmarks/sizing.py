"""What a job of 1,000 ranks takes: cores, bytes a day and series."""

import tempfile
from pathlib import Path

from benchmarks import cluster
from benchmarks.report import spread
from devtools.broker import broker

RANKS = 1000


def size(folder, pattern):
    return sum(path.stat().st_size for path in Path(folder).rglob(pattern))


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        broker(Path(folder)) as brokers,
        cluster.running(brokers, cluster.COMMANDS) as running,
    ):
        load = running.load(RANKS)
        cores, _, pace = cluster.usage(running, RANKS)
        series, sent = running.series(), running.check(load)
        running.check_store(sent)
        sizes = {topic: size(folder, f"*.{topic}-*/*.log") for topic in ("raw", "timeline")}
        sizes["store"] = size(running.folder, "*.parquet")
    print(
        f"{RANKS:,} ranks of {cluster.EVENTS_A_SECOND} events a second, {pace}: {series:,} series"
    )
    for stage, own in cores.items():
        print(f"  {stage}: {spread(own)} cores")
    for name, total in sizes.items():
        daily = total / sent * RANKS * cluster.EVENTS_A_SECOND * 86_400
        print(f"  {name}: {total / sent:.1f} bytes an event, {daily / 1e9:.0f} GB a day")


if __name__ == "__main__":
    main()
