"""The pages around the report. Links are relative, so a proxy may serve them below any path."""

from collections.abc import Iterator, Mapping
from html import escape
from typing import Any
from urllib.parse import urlencode, urlsplit

from ticktrace_query import _job_list
from ticktrace_query._report import Report
from ticktrace_reports import page, report_page
from ticktrace_reports.page import text
from ticktrace_web.selection import PARAMETERS

MOST_JOBS = 1000
_PARAMETER_OF_FLAG = {"since": "from", "until": "to"}
_FIELDS = {"ranks": "0-3,8", "steps": "10-20", "from": "10m", "to": "2026-01-31T08:00:00Z"}


def job_list(rows: list[dict[str, Any]], every: bool, notes: list[str]) -> str:
    other = _link("./", "Latest attempts") if every else _link("./", "Every attempt", {"all": 1})
    body = [f"<h1>Jobs</h1><nav>{other}</nav>", *_notes(notes)]
    if not rows:
        body.append('<p class="card">No job has been traced yet.</p>')
        return page.document("ticktrace", body)
    header = (
        f"<th>{name.replace('_', ' ')}</th>" for name in (*_job_list.TEXTS, *_job_list.NUMBERS, "")
    )
    body.append(f"<table><tr>{''.join(header)}</tr>")
    for row in rows[::-1][:MOST_JOBS]:
        which = {"job": row["job"], "attempt": row["attempt"]}
        cells = [_link("report", row["job"], which), *(text(row[n]) for n in _job_list.TEXTS[1:])]
        cells += [*(f"{row[name]:,}" for name in _job_list.NUMBERS), _link("trace", "trace", which)]
        body.append(f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>")
    rest = len(rows) - MOST_JOBS
    body.append("</table>" + f'<p class="quiet">And {rest:,} older ones.</p>' * (rest > 0))
    return page.document("ticktrace", body)


def report(made: Report, given: Mapping[str, str], notes: list[str]) -> str:
    top = [_menu(_link("trace", "Trace", _kept(given))), *_notes(notes)]
    return report_page.render(made, top, _trace_link)


def _trace_link(flags: dict[str, str]) -> str:
    parameters = {_PARAMETER_OF_FLAG.get(flag, flag): value for flag, value in flags.items()}
    return _link("trace", "Open in Perfetto", parameters)


def trace(given: Mapping[str, str], perfetto_url: str) -> str:
    """Its script fetches the trace and hands it to Perfetto's page, which needs no access here."""
    kept = _kept(given)
    hidden = (
        f'<input type="hidden" name="{name}" value="{escape(value)}">'
        for name, value in kept.items()
        if name in ("job", "attempt")
    )
    fields = (
        f'<label>{name} <input name="{name}" value="{text(kept.get(name, ""))}"'
        f' placeholder="{example}"></label>'
        for name, example in (_FIELDS | ({"last": "30s"} if "last" in kept else {})).items()
    )
    source = text(f"export?{urlencode(kept | {'fit': 1})}")
    body = [
        f'<header class="viewer"><h1>{text(kept["job"])}</h1>',
        _menu(_link("report", "Report", kept), '<a id="download" hidden>Download</a>'),
        f'<form action="trace">{"".join([*hidden, *fields])}<button>Show</button></form>',
        '<p id="status" class="quiet" role="status">Reading the trace…</p></header>',
        f'<iframe title="Perfetto" src="{text(perfetto_url)}#!/?mode=embedded"'
        f' data-trace="{source}"></iframe>',
        '<script src="trace.js"></script>',
    ]
    origin = "{0.scheme}://{0.netloc}".format(urlsplit(perfetto_url))
    policy = f"{page.POLICY}; script-src 'self'; connect-src 'self'; frame-src {origin}"
    return page.document(f"{kept['job']}: ticktrace trace", body, policy)


def sign_in(was_wrong: bool) -> str:
    """It is posted to the address that was asked for."""
    body = [
        "<h1>ticktrace</h1>",
        *_notes(["That is not the token."] * was_wrong),
        '<form method="post" class="card"><label>Token <input name="token" type="password"'
        ' autocomplete="current-password" autofocus required></label>'
        "<button>Sign in</button></form>",
    ]
    return page.document("ticktrace", body)


def refusal(message: str) -> str:
    return page.document("ticktrace", [_menu(), *_notes([message])])


def _kept(given: Mapping[str, str]) -> dict[str, Any]:
    return {name: given[name] for name in PARAMETERS if given.get(name)}


def _link(path: str, label: str, parameters: Mapping[str, object] = {}) -> str:
    address = f"{path}?{urlencode(parameters)}" if parameters else path
    return f'<a href="{text(address)}">{text(label)}</a>'


def _menu(*links: str) -> str:
    return f"<nav>{_link('./', 'Jobs')}{''.join(links)}</nav>"


def _notes(notes: list[str]) -> Iterator[str]:
    return (f'<section class="card warning" role="alert">{text(n)}</section>' for n in notes)
