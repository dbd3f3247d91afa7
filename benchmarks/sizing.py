"""What a job of 1,000 ranks takes: cores, bytes a day and series."""

import tempfile
from pathlib import Path

from benchmarks.cluster import EVENTS_PER_SECOND, running
from benchmarks.report import spread
from devtools.broker import broker

_RANKS = 1000
_SECONDS_PER_DAY = 86_400


def _total_bytes(folder, pattern):
    return sum(path.stat().st_size for path in Path(folder).rglob(pattern))


def main():
    """Runs the job for a minute, and prints its costs."""
    with (
        tempfile.TemporaryDirectory() as kafka_folder,
        broker(Path(kafka_folder)) as brokers,
        running(brokers) as cluster,
    ):
        load = cluster.start_load(_RANKS)
        usage = cluster.measure_usage(_RANKS)
        series = cluster.count_series()
        sent = cluster.check_metrics(load)
        cluster.check_store(sent)
        sizes = {
            "raw": _total_bytes(kafka_folder, "*.raw-*/*.log"),
            "timeline": _total_bytes(kafka_folder, "*.timeline-*/*.log"),
            "store": _total_bytes(cluster.folder, "*.parquet"),
        }
    print(
        f"{_RANKS:,} ranks of {EVENTS_PER_SECOND} events a second, {usage.pace}: {series:,} series"
    )
    for stage, cores in usage.cores.items():
        print(f"  {stage}: {spread(cores)} cores")
    for name, size_bytes in sizes.items():
        bytes_per_event = size_bytes / sent
        bytes_per_day = bytes_per_event * _RANKS * EVENTS_PER_SECOND * _SECONDS_PER_DAY
        print(f"  {name}: {bytes_per_event:.1f} bytes an event, {bytes_per_day / 1e9:.0f} GB a day")


if __name__ == "__main__":
    main()
