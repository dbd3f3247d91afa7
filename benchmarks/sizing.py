"""What `loadgen`'s default job takes with the chart's default settings: cores, bytes and series."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks import large_job, scraping
from benchmarks.relay import Relay
from benchmarks.workers import TODAY
from devtools.broker import broker

_SECONDS_PER_DAY = 86_400


def _topic_bytes(kafka_folder, runs):
    """The compressed size of each topic, in the broker's files of those who wrote it."""
    sizes = Counter()
    for stage, run in runs.items():
        topics = ["raw"] if stage == "convert" else []
        for topic in [*topics, *TODAY.workers[stage].writes]:
            files = kafka_folder.rglob(f"{run.prefix}.{topic}-*/*.log")
            sizes[f"topic {topic}"] += sum(path.stat().st_size for path in files)
    return sizes


def main():
    """Runs the job through each worker, and prints its costs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1000)
    parser.add_argument("--seconds", type=int, default=60, help="of the job")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as kafka_folder, broker(Path(kafka_folder)) as brokers:
        relay = Relay(TODAY, brokers, large_job.straggling_job(options.ranks), options.seconds)
        runs = {stage: relay.run(stage) for stage in TODAY.workers}
        sizes = _topic_bytes(Path(kafka_folder), runs)
    for folder, size_bytes in sorted(runs["traces"].stored_bytes.items()):
        if size_bytes and folder != "streams":  # That has only each stream's last heartbeat.
            sizes[f"store's {folder}/"] = size_bytes

    series = scraping.count_series(runs["prometheus"].scrapes[-1].page)
    events_per_second = relay.events / options.seconds
    print(f"{options.ranks:,} ranks, {events_per_second:,.0f} events a second: {series:,} series")
    for stage, run in runs.items():
        print(f"  {stage}: {run.cores:.2f} cores")
    for name, size_bytes in sizes.items():
        bytes_per_event = size_bytes / relay.events
        bytes_per_day = bytes_per_event * events_per_second * _SECONDS_PER_DAY
        print(f"  {name}: {bytes_per_event:.1f} bytes an event, {bytes_per_day / 1e9:.1f} GB a day")


if __name__ == "__main__":
    main()
