"""The report as one HTML page. It has no script, and fetches nothing."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ticktrace_analysis.model.arrays import mean
from ticktrace_analysis.model.episodes import CRITICAL, WARNING
from ticktrace_analysis.model.lateness import Lateness
from ticktrace_cli import console
from ticktrace_query._report import Report
from ticktrace_reports import page, report_text
from ticktrace_reports.page import text
from ticktrace_schemas.access import Access
from ticktrace_schemas.rows import Array

_MOST_ROWS, _MOST_COLUMNS, _MOST_BARS = 48, 120, 32
_LEVELS = (0.025, WARNING / 2, WARNING, CRITICAL, 2 * CRITICAL)

Link = Callable[[dict[str, str]], str]


def write(report: Report, path: Path, access: Access | None = None) -> None:
    with console.writing(path, access) as file:
        file.write(render(report).encode())


def render(report: Report, top: Sequence[str] = (), link: Link | None = None) -> str:
    """`top` is HTML that goes first. `link` gives each finding's, instead of its command."""
    about = report.as_json()
    links = [link and link(report.selection(finding)) for finding in report.findings]
    body = [
        *top,
        f"<h1>{text(about['job'])}</h1>",
        f'<p class="quiet">attempt {text(about["attempt"])}, {about["state"]},'
        f" {about['ranks']:,} rank{'s' * (about['ranks'] != 1)}, {report.steps_read}</p>",
        *map(_finding, about["findings"], links),
        *_verdict(about),
        *(_heat_map(report) if len(report.job.times) else ()),
        *(_phases(about) if about["by_rank"] else ()),
        *(f'<p class="quiet">{text(line)}</p>' for line in report_text.supply_lines(about)),
    ]
    return page.document(f"{about['job']}: ticktrace report", body)


def _prose(words: str) -> str:
    """What stands between backticks is code."""
    parts = text(words).split("`")
    if len(parts) % 2 == 0:
        return "`".join(parts)
    return "".join(f"<code>{part}</code>" if n % 2 else part for n, part in enumerate(parts))


def _finding(finding: dict[str, Any], link: str | None) -> str:
    facts = report_text.facts(finding).items()
    rows = "".join(f"<dt>{label}</dt><dd>{_prose(words)}</dd>" for label, words in facts)
    see_it = link or f'<code class="command">{text(finding["export"])}</code>'
    return (
        f'<section class="card {finding["severity"]}"><p class="kind">{finding["severity"]}:'
        f" {finding['kind'].replace('_', ' ')}</p><h2>{_prose(finding['summary'])}</h2><dl>{rows}"
        f"<dt>See it</dt><dd>{see_it}</dd></dl></section>"
    )


def _verdict(about: dict[str, Any]) -> Iterator[str]:
    heading = report_text.verdict(about)
    if spots := "".join(f"<li>{_prose(spot['summary'])}</li>" for spot in about["blind_spots"]):
        yield f'<section class="card"><p>{heading}</p><ul>{spots}</ul></section>'
    elif heading:
        yield f'<p class="card">{heading}</p>'


def _heat_map(report: Report) -> Iterator[str]:
    """Where there are too many, a column is the mean of its steps and a row its latest rank."""
    times = report.job.times
    late = Lateness(times, report.job.peers).late_with_collections / times.step_ns[:, None]
    columns = np.array_split(np.arange(len(times)), min(len(times), _MOST_COLUMNS))
    rows = np.array_split(np.arange(len(times.ranks)), min(len(times.ranks), _MOST_ROWS))
    by_column = np.array([mean(late[at].clip(0), axis=0) for at in columns])
    paces = [float(np.mean(times.step_ns[at])) / 1e6 for at in columns]
    labels = [_span("step", times.numbers[at]) for at in columns]
    yield "<h3>Lateness, by rank and step</h3>"
    yield f'<div class="map {"dense" * (len(rows) > 16)}"><span>step time</span><div class="pace">'
    for pace, label in zip(paces, labels, strict=True):
        yield f'<i style="height:{pace / max(paces):.0%}" title="{label}: {pace:,.1f} ms"></i>'
    yield "</div>"
    for at in rows:
        shares, who = by_column[:, at].max(axis=1), times.ranks[at[by_column[:, at].argmax(axis=1)]]
        cells = (
            f'<i class="l{level}" title="rank {rank}, {label}: {share:.0%} late"></i>'
            for level, rank, label, share in zip(
                np.digitize(shares, _LEVELS), who, labels, shares, strict=True
            )
        )
        yield f"<span>{_span('rank', times.ranks[at])}</span><div>{''.join(cells)}</div>"
    ticks = times.numbers[np.unique(np.linspace(0, len(times) - 1, 5).astype(int))]
    yield f'<span>step</span><div class="axis">{"".join(f"<b>{n}</b>" for n in ticks)}</div></div>'
    keys = (f'<span><i class="l{n}"></i>{level:.1%}</span>' for n, level in enumerate(_LEVELS, 1))
    yield f'<p class="legend">Share of the step behind its peers, from {"".join(keys)}</p>'


def _span(what: str, numbers: Array) -> str:
    return f"{what} {numbers[0]}" if len(numbers) == 1 else f"{what}s {numbers[0]}-{numbers[-1]}"


def _whole(row: dict[str, Any]) -> float:
    return float(row["mean_ms"]["step"] + row["mean_ms"].get("pause", 0))


def _phases(about: dict[str, Any]) -> Iterator[str]:
    rows = report_text.chosen_ranks(about, _MOST_BARS)
    longest = max(max(map(_whole, rows)), 1e-9)
    parts = [part for part in rows[0]["mean_ms"] if part != "step"]
    some = f", on {len(rows)} of the ranks" * (len(rows) < len(about["by_rank"]))
    yield f'<h3>The mean step, by phase{some}</h3><div class="bars">'
    for row in rows:
        times = row["mean_ms"]
        bars = (
            f'<i class="{part}" style="width:{times[part] / longest:.2%}"'
            f' title="{part}: {times[part]:,.1f} ms"></i>'
            for part in parts
        )
        yield f'<span title="{text(row["host"] or "")}">rank {row["rank"]}</span>'
        yield f"<div>{''.join(bars)}</div><b>{_whole(row):,.1f} ms</b>"
    keys = (f'<span><i class="{part}"></i>{part}</span>' for part in parts)
    yield f'</div><p class="legend">{"".join(keys)}</p>'
