"""The pages around the report. Links are relative, so a proxy may serve them below any path."""

from collections.abc import Iterator, Mapping
from html import escape
from typing import Any
from urllib.parse import urlencode, urlsplit

from ticktrace_query import Report
from ticktrace_reports import page, report_page
from ticktrace_reports.job_list import NUMBER_COLUMNS, TEXT_COLUMNS, worst_in_short
from ticktrace_reports.page import text
from ticktrace_web.selection import non_empty

_MAX_JOBS = 1000
_PARAMETER_OF_FLAG = {"since": "from", "until": "to"}
_PLACEHOLDERS = {"ranks": "0-3,8", "steps": "10-20", "from": "10m", "to": "2026-01-31T08:00:00Z"}


def jobs(rows: list[dict[str, Any]], all_attempts: bool, warnings: list[str]) -> str:
    """The front page: the newest jobs first."""
    switch = _link("./", "Every attempt", {"all": 1})
    if all_attempts:
        switch = _link("./", "Latest attempts")
    body = [f"<h1>Jobs</h1><nav>{switch}</nav>", *_alerts(warnings)]
    if not rows:
        body.append('<p class="card">No job has been traced yet.</p>')
        return page.document("ticktrace", body)

    names = (*TEXT_COLUMNS, *NUMBER_COLUMNS, "worst", "")
    header = "".join(f"<th>{name.replace('_', ' ')}</th>" for name in names)
    body.append(f"<table><tr>{header}</tr>")
    body += map(_job_row, reversed(rows[-_MAX_JOBS:]))
    body.append("</table>")
    if len(rows) > _MAX_JOBS:
        body.append(f'<p class="quiet">And {len(rows) - _MAX_JOBS:,} older ones.</p>')
    return page.document("ticktrace", body)


def report(diagnosed: Report, parameters: Mapping[str, str]) -> str:
    """The report's page, with links to the trace."""
    top = [_menu(_link("trace", "Trace", non_empty(parameters))), *_alerts(diagnosed.warnings)]
    return report_page.render(diagnosed, top, _example_link)


def trace(parameters: Mapping[str, str], perfetto_url: str) -> str:
    """The page whose script fetches a trace, and hands it to Perfetto's page in a frame."""
    selection = non_empty(parameters)
    source = text(f"export?{urlencode({**selection, 'fit': 1})}")
    body = [
        f'<header class="viewer"><h1>{text(selection["job"])}</h1>',
        _menu(_link("report", "Report", selection), '<a id="download" hidden>Download</a>'),
        f'<form action="trace">{"".join(_form_fields(selection))}<button>Show</button></form>',
        '<p id="status" class="quiet" role="status">Reading the trace…</p></header>',
        f'<iframe title="Perfetto" src="{text(perfetto_url)}#!/?mode=embedded"'
        f' data-trace="{source}"></iframe>',
        '<script src="trace.js"></script>',
    ]
    perfetto = urlsplit(perfetto_url)
    origin = f"{perfetto.scheme}://{perfetto.netloc}"
    policy = f"{page.POLICY}; script-src 'self'; connect-src 'self'; frame-src {origin}"
    return page.document(f"{selection['job']}: ticktrace trace", body, policy)


def sign_in(was_wrong: bool) -> str:
    """The form that asks for the token. It is posted to the address that was asked for."""
    body = [
        "<h1>ticktrace</h1>",
        *_alerts(["That is not the token."] if was_wrong else []),
        '<form method="post" class="card"><label>Token <input name="token" type="password"'
        ' autocomplete="current-password" autofocus required></label>'
        "<button>Sign in</button></form>",
    ]
    return page.document("ticktrace", body)


def refusal(lines: list[str]) -> str:
    """The page of an error."""
    return page.document("ticktrace", [_menu(), *_alerts(lines)])


def _job_row(row: dict[str, Any]) -> str:
    attempt = {"job": row["job"], "attempt": row["attempt"]}
    cells = [
        _link("report", row["job"], attempt),
        *(text(row[name]) for name in TEXT_COLUMNS[1:]),
        *(f"{row[name]:,}" for name in NUMBER_COLUMNS),
        text(worst_in_short(row)),
        _link("trace", "trace", attempt),
    ]
    return f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def _example_link(flags: dict[str, str]) -> str:
    parameters = {_PARAMETER_OF_FLAG.get(flag, flag): value for flag, value in flags.items()}
    return _link("trace", "Open in Perfetto", parameters)


def _form_fields(selection: dict[str, str]) -> Iterator[str]:
    for name in ("job", "attempt"):
        if name in selection:
            yield f'<input type="hidden" name="{name}" value="{escape(selection[name])}">'
    placeholders = _PLACEHOLDERS | {"last": "30s"} if "last" in selection else _PLACEHOLDERS
    for name, placeholder in placeholders.items():
        yield (
            f'<label>{name} <input name="{name}" value="{text(selection.get(name, ""))}"'
            f' placeholder="{placeholder}"></label>'
        )


def _link(path: str, label: str, parameters: Mapping[str, object] | None = None) -> str:
    address = f"{path}?{urlencode(parameters)}" if parameters else path
    return f'<a href="{text(address)}">{text(label)}</a>'


def _menu(*links: str) -> str:
    return f"<nav>{_link('./', 'Jobs')}{''.join(links)}</nav>"


def _alerts(lines: list[str]) -> Iterator[str]:
    return (f'<section class="card warning" role="alert">{text(line)}</section>' for line in lines)
