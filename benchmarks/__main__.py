import statistics
import tempfile
from pathlib import Path

from benchmarks import pipeline, span
from benchmarks.report import spread, verdict
from devtools.broker import broker

RUNS = 5


def main():
    print("CPU time, as median (least to most).\n")
    times = span.measure()
    print(f"with nullcontext():           {spread(times['nothing'], 0)} ns")
    for name, label in (("plain", "a span:"), ("with_arguments", "with a category and argument:")):
        ratios = [ours / peer for ours, peer in zip(times[name], times["nothing"], strict=True)]
        print(f"{label:29} {spread(times[name], 0)} ns, {spread(ratios)} of nullcontext", end="")
        print(f"; target 1: {verdict(statistics.median(ratios) <= 1)}")

    print(f"\nraw to store, {pipeline.EVENTS:,} events in batches of {pipeline.EVENTS_PER_BATCH:,}")
    with tempfile.TemporaryDirectory() as folder, broker(Path(folder)) as address:
        for label, brokers in (("embedded log", ""), ("Kafka, broker apart", address)):
            runs = [(pipeline.measure(brokers), pipeline.peer()) for _ in range(RUNS)]
            rates = [pipeline.EVENTS / sum(stages.values()) / 1e6 for stages, _ in runs]
            ratios = [peer / sum(stages.values()) for stages, peer in runs]
            met = verdict(statistics.median(rates) >= 1)
            print(f"{label}: {spread(rates)} M events a CPU-second; target 1: {met}")
            print(f"  {spread(ratios, 1)} times as fast as json.dumps and json.loads of each event")
            for stage in runs[0][0]:
                ns = [stages[stage] / pipeline.EVENTS * 1e9 for stages, _ in runs]
                print(f"  {stage}: {spread(ns, 0)} ns an event")


main()
