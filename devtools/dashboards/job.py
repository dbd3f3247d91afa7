"""The dashboard of one job, which shows which rank is slow, and in what."""

from grafana_foundation_sdk.builders import common, dashboard, statetimeline, timeseries
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models

from devtools.dashboards import parts, promql
from devtools.dashboards.parts import graph, stacked, stat_panel, table_panel, web_link
from ticktrace_analysis.model.episodes import CRITICAL_SHARE, WARNING_SHARE

_MAX_RANKS = 32
_COLORS_BY_LATENESS = {
    WARNING_SHARE / 2: "#f8cd7e",
    WARNING_SHARE: "#f09a3e",
    CRITICAL_SHARE: "#d9532b",
    2 * CRITICAL_SHARE: "#9c1c1c",
}


def _selector(*labels: str) -> str:
    """Returns a PromQL selector of the chosen job, and of these further labels."""
    return "{" + ",".join(["training_job=${job:doublequote}", *labels]) + "}"


_MEAN_STEP = promql.mean_step_seconds(_selector())


def _step_parts(*labels: str) -> str:
    return f"max by (part) (ticktrace_step_part_seconds{_selector(*labels)})"


def _heat_map() -> statetimeline.Panel:
    lateness = f"ticktrace_rank_lateness_ratio{_selector()}"
    latest_ranks = (
        f"topk({_MAX_RANKS}, max by (rank) (avg_over_time({lateness}[$__range] @ end())))"
    )
    (query,) = parts.queries(
        {"{{rank}}": f"max by (rank) ({lateness}) and on (rank) {latest_ranks}"}
    )
    selection = f"{parts.UP_TO_THE_POINT}&ranks=${{__field.labels.rank}}"
    return (
        statetimeline.Panel()
        .title("Lateness by rank")
        .description(
            f"The share of the time that a rank is behind its peers, for the {_MAX_RANKS} ranks"
            " that are latest over the range."
        )
        .span(24)
        .height(14)
        .per_page(_MAX_RANKS)
        .unit("percentunit")
        .color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.THRESHOLDS))
        .thresholds(parts.thresholds("#80808033", _COLORS_BY_LATENESS))
        .show_value(styles.VisibilityMode.NEVER)
        .merge_values(False)
        .line_width(0)
        .fill_opacity(100)
        .max_data_points(120)
        .legend(common.VizLegendOptions().show_legend(True))
        .with_target(query.range())
        .data_links([web_link("Trace of this rank, up to here", "trace", "job", selection)])
    )


def _graphs() -> list[timeseries.Panel]:
    running = "ticktrace_streams" + _selector('state="running"') + " > 0"
    percentile = promql.step_quantile_seconds(0.99, _selector(), running)
    mean_spans = promql.mean_span_seconds(_selector('name!="step"'), running)
    queue_ratio = f"ticktrace_input_queue_ratio{_selector()}"
    recorded = f"ticktrace_events_total{_selector()}"
    dropped = f"ticktrace_events_dropped_total{_selector()}"
    return [
        graph(
            "Step time",
            "The percentile is only as fine as the histogram's buckets.",
            "s",
            {"mean": _MEAN_STEP, "99th percentile": percentile},
        ),
        stacked(graph("Phases", "The mean step, by part.", "s", {"{{part}}": _step_parts()})),
        stacked(
            graph(
                "Wait against transfer",
                "Time blocked. Wait is for a late rank or a worker; transfer is the network's.",
                "s",
                {"{{part}}": _step_parts('part=~"wait|transfer"')},
            )
        ),
        graph(
            "Input queues",
            "The share of batches that found a queue empty, or full. Empty starves the trainer.",
            "percentunit",
            {"{{queue}} {{state}}": f"max by (queue, state) ({queue_ratio})"},
        ).max(1),
        graph(
            "Spans",
            "The mean time of the ten longest. Where none has just ended, it is of earlier ones.",
            "s",
            {"{{name}}": f"topk(10, {mean_spans})"},
        ),
        graph(
            "Events",
            "A trace has gaps where events are dropped.",
            "cps",
            {
                "recorded": f"sum(rate({recorded}[$__rate_interval]))",
                "dropped": f"sum(rate({dropped}[$__rate_interval]))",
            },
        ),
    ]


def board() -> dashboard.Dashboard:
    """Builds the job dashboard."""
    report_link = web_link("Report", "report", "job")
    trace_link = web_link("Trace", "trace", "job")
    point_link = web_link("Trace up to here", "trace", "job", parts.UP_TO_THE_POINT)
    oldest_heartbeat = f"min(ticktrace_rank_last_seen_timestamp_seconds{_selector()})"
    panels = [
        stat_panel("Ranks", "none", f"count(ticktrace_rank_steps_total{_selector()})"),
        stat_panel("Step", "s", _MEAN_STEP),
        stat_panel(
            "Latest rank",
            "percentunit",
            f"max(ticktrace_rank_lateness_ratio{_selector()})",
            bad_from=WARNING_SHARE,
        ),
        stat_panel("Oldest heartbeat", "s", f"time() - {oldest_heartbeat}", bad_from=60),
        table_panel(
            "Findings",
            "A row with no rank has no single culprit. The report has the evidence and advice.",
            {"": f"max by (kind, cause, severity, rank, host) (ticktrace_finding{_selector()})"},
        )
        .height(5)
        .no_value("none")
        .data_links([report_link]),
        _heat_map().links([report_link, trace_link]),
        *(panel.links([report_link, trace_link]).data_links([point_link]) for panel in _graphs()),
    ]
    job_variable = (
        dashboard.QueryVariable("job")
        .label("Job")
        .datasource(parts.DATA_SOURCE)
        .query("label_values(ticktrace_streams, training_job)")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
    )
    return (
        parts.board("job", "job", panels)
        .with_variable(job_variable)
        .link(report_link)
        .link(trace_link)
    )
