"""The report for a terminal."""

import shutil
import textwrap
from collections.abc import Iterator
from typing import Any, TextIO

from ticktrace_cli import console
from ticktrace_query._report import Report

MOST_RANKS, _MOST_PIPELINES = 16, 4
NOTHING_SEEN = "No findings in what could be seen, but there are blind spots:"
_IN_SUMMARY = ("pattern", "state", "stack", "pass", "last_pass", "failed_attempts")


def show(report: Report, file: TextIO) -> None:
    about, attempt = report.as_json(), report.job.attempt
    title = f"{attempt}, {attempt.state}: {attempt.events:,} events, {attempt.dropped:,} dropped"
    print(console.printable(title), file=file)
    if rows := chosen_ranks(about):
        print(f"\nMean time in a step, of {report.steps_read}:", file=file)
        header = ["", "steps", *(f"{part} ms" for part in rows[0]["mean_ms"])]
        cells = [
            [
                f"rank {row['rank']}",
                str(row["steps"]),
                *(f"{t:.1f}" for t in row["mean_ms"].values()),
            ]
            for row in rows
        ]
        console.print_table(header, cells, 1, file)
        if rest := len(about["by_rank"]) - len(rows):
            print(f"and {rest:,} more ranks", file=file)
    for line in supply_lines(about):
        print(console.printable(line), file=file)
    for finding in about["findings"]:
        print("", *_lines(finding), sep="\n", file=file)
    if heading := verdict(about):
        print(f"\n{heading}", file=file)
    for spot in about["blind_spots"]:
        print(_wrapped("  - ", spot["summary"], 4), file=file)


def verdict(about: dict[str, Any]) -> str:
    """What follows the findings, and leads to the blind spots."""
    if not about["blind_spots"]:
        return "" if about["findings"] else "No findings."
    return "Blind spots:" if about["findings"] else NOTHING_SEEN


def chosen_ranks(about: dict[str, Any], most: int = MOST_RANKS) -> list[dict[str, Any]]:
    """Of a large job: some that the findings name, and those that wait least and most."""
    rows = sorted(about["by_rank"], key=lambda row: row["mean_ms"].get("wait", 0))
    named = {rank for finding in about["findings"] for rank in finding["ranks"][: most // 4]}
    longest = [row for row in rows[-most // 4 :] if row["rank"] not in named]
    rows = [row for row in rows if row["rank"] in named] + longest + rows
    kept = list({row["rank"]: row for row in rows}.values())[:most]
    return sorted(kept, key=lambda row: row["rank"])


def supply_lines(about: dict[str, Any]) -> Iterator[str]:
    for name, queue in about["queues"].items():
        yield (
            f"Of {queue['total']:,} batches, {queue['empty']:,} found the {name} queue empty and"
            f" {queue['full']:,} full."
        )
    starved = {rank for finding in about["findings"] for rank in finding["ranks"]}
    pipelines = sorted(about["input_pipelines"], key=lambda each: each["rank"] not in starved)
    yield from map(_pipeline_line, pipelines[:_MOST_PIPELINES])
    if loads := about["cpu_busy_percent"]:
        busiest = max(loads, key=loads.get)
        yield (
            f"The CPU is {loads[busiest]}% busy on {busiest}"
            + ", the busiest host" * (len(loads) > 1)
            + "."
        )


def _pipeline_line(about: dict[str, Any]) -> str:
    usage = (f"{each['name']} {each['queue_usage']:.0%}" for each in about["operators"][::-1])
    parts = {
        "getting a batch takes {} ms": about["mean_get_ms"],
        "the operators' queues are filled to {}": ", ".join(usage) or None,
        "the bottleneck is {}": " and ".join(about["bottlenecks"]) or None,
        "the slowest stage is {}": about["stage"],
        "the CPU is {}% busy": about["cpu_busy_percent"],
    }
    told = "; ".join(text.format(value) for text, value in parts.items() if value is not None)
    return f"MindData on rank {about['rank']}: {told or 'only its device queue is known'}."


def facts(finding: dict[str, Any]) -> dict[str, str]:
    """By label, what follows a finding's summary."""
    hosts, evidence = finding["hosts"], finding["evidence"]
    numbers = (f"{k}={_plain(v)}" for k, v in evidence.items() if k not in _IN_SUMMARY)
    found = {
        "Hosts": ", ".join(hosts[:8]) + f" and {len(hosts) - 8} more" * (len(hosts) > 8),
        "Since": finding["since"] or "",
        "Pass": passes(evidence) and f"{passes(evidence)}. Step numbers begin again in each pass.",
        "Evidence": " ".join(numbers),
        "Stack": " < ".join(map(str, evidence.get("stack", [])[:6])),
        "Advice": finding["advice"],
    }
    return {label: text for label, text in found.items() if text}


def passes(evidence: dict[str, Any]) -> str:
    """Such as "3" or "2 to 4", where step numbers begin again."""
    ends = dict.fromkeys(str(evidence[key]) for key in ("pass", "last_pass") if key in evidence)
    return " to ".join(ends)


def _plain(value: object) -> str:
    if isinstance(value, dict):
        return "(" + ",".join(f"{key}={item}" for key, item in value.items()) + ")"
    if isinstance(value, str) and " " in value:
        return f'"{value}"'
    return f"{value:g}" if isinstance(value, float) else str(value)


def _lines(finding: dict[str, Any]) -> Iterator[str]:
    yield _wrapped(f"{finding['severity'].upper()} {finding['kind']}: ", finding["summary"], 2)
    for label, text in facts(finding).items():
        yield _wrapped(f"  {label}:".ljust(12), text, 12)
    yield f"  See it:   {console.printable(finding['export'])}"


def _wrapped(label: str, text: str, indent: int) -> str:
    return textwrap.fill(
        console.printable(text),
        min(max(shutil.get_terminal_size((100, 0)).columns, 60), 120),
        initial_indent=label,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
