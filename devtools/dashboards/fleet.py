"""Every job: which one needs a look."""

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models.dashboard import DynamicConfigValue

from devtools.dashboards import parts
from devtools.dashboards.parts import graph, listing, number, web_link

_STEP = parts.mean_seconds("ticktrace_step_duration_seconds", "training_job")
_RUNNING = 'max by (training_job) (ticktrace_streams{state="running"}) > 0'
_KINDS = "count by (training_job, kind) (ticktrace_finding)"
_LATE = "max by (training_job) (ticktrace_rank_lateness_ratio)"


def _links(job: str, selection: str = parts.RANGE) -> list[dashboard.DashboardLink]:
    variables = f"var-job=${{{job}:percentencode}}&${{datasource:queryparam}}"
    return [
        parts.link("Dashboard", f"/d/ticktrace-job?{variables}&{parts.RANGE}").target_blank(False),
        web_link("Report", "report", job),
        web_link("Trace", "trace", job, selection),
    ]


def board() -> dashboard.Dashboard:
    of_row = _links("__data.fields.training_job")
    of_line = _links("__field.labels.training_job", parts.UP_TO_THE_POINT)
    jobs = listing(
        "Jobs",
        "Those that have reported in the last ten minutes.",
        {
            "ranks": "count by (training_job) (ticktrace_rank_steps_total)",
            "step": _STEP,
            "latest rank": _LATE,
            "findings": f"count by (training_job) ({_KINDS})",
        },
    )
    for column, unit in (("step", "s"), ("latest rank", "percentunit")):
        jobs.override_by_name(column, [DynamicConfigValue("unit", unit)])
    panels = [
        number("Running jobs", "none", f"count({_RUNNING}) or vector(0)"),
        number(
            "Their ranks",
            "none",
            f"count(ticktrace_rank_steps_total and on (training_job) {_RUNNING}) or vector(0)",
        ),
        number(
            "Jobs with a finding",
            "none",
            "count(count by (training_job) (ticktrace_finding)) or vector(0)",
            bad_from=1,
        ),
        number(
            "Hosts with a finding",
            "none",
            'count(count by (host) (ticktrace_finding{host!=""})) or vector(0)',
            bad_from=1,
        ),
        listing(
            "Findings",
            "A row with no rank has no single culprit. The report has the evidence and advice.",
            {"": "max by (training_job, kind, severity, rank, host) (ticktrace_finding)"},
        )
        .no_value("none")
        .data_links([*of_row]),
        jobs.height(8).data_links([*of_row]),
        graph("Step time", "The mean.", "s", {"{{training_job}}": _STEP}).data_links([*of_line]),
        graph(
            "The latest rank",
            "The share of the time that each job's latest rank is behind its peers.",
            "percentunit",
            {"{{training_job}}": _LATE},
        ).data_links([*of_line]),
    ]
    return parts.board("fleet", "fleet", panels)
