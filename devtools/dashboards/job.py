"""One job: which rank is slow, and in what."""

from grafana_foundation_sdk.builders import common, dashboard, statetimeline
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models

from devtools.dashboards import parts
from devtools.dashboards.parts import graph, listing, number, stacked, web_link
from ticktrace_analysis.model.episodes import CRITICAL_SHARE, WARNING_SHARE

_MOST_RANKS = 32
_SHADES = {
    WARNING_SHARE / 2: "#f8cd7e",
    WARNING_SHARE: "#f09a3e",
    CRITICAL_SHARE: "#d9532b",
    2 * CRITICAL_SHARE: "#9c1c1c",
}


def _of(*labels: str) -> str:
    return "{" + ",".join(["training_job=${job:doublequote}", *labels]) + "}"


def _heat_map() -> statetimeline.Panel:
    late = f"ticktrace_rank_lateness_ratio{_of()}"
    latest = f"topk({_MOST_RANKS}, max by (rank) (avg_over_time({late}[$__range] @ end())))"
    (query,) = parts.queries({"{{rank}}": f"max by (rank) ({late}) and on (rank) {latest}"})
    selection = f"{parts.UP_TO_THE_POINT}&ranks=${{__field.labels.rank}}"
    return (
        statetimeline.Panel()
        .title("Lateness by rank")
        .description(
            f"The share of the time that a rank is behind its peers, for the {_MOST_RANKS} ranks"
            " that are latest over the range."
        )
        .span(24)
        .height(14)
        .per_page(_MOST_RANKS)
        .unit("percentunit")
        .color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.THRESHOLDS))
        .thresholds(parts.thresholds("#80808033", _SHADES))
        .show_value(styles.VisibilityMode.NEVER)
        .merge_values(False)
        .line_width(0)
        .fill_opacity(100)
        .max_data_points(120)
        .legend(common.VizLegendOptions().show_legend(True))
        .with_target(query.range())
        .data_links([web_link("Trace of this rank, up to here", "trace", "job", selection)])
    )


def board() -> dashboard.Dashboard:
    steps, part = "ticktrace_step_duration_seconds", "max by (part) (ticktrace_step_part_seconds{})"
    buckets = f"sum by (le) (rate({steps}_bucket{_of()}[$__rate_interval]))"
    step = parts.mean_seconds(steps, "training_job", _of())
    dropped = f"ticktrace_events_dropped_total{_of()}"
    graphs = [
        graph(
            "Step time",
            "The percentile is only as fine as the histogram's buckets.",
            "s",
            {"mean": step, "99th percentile": f"histogram_quantile(0.99, {buckets})"},
        ),
        stacked(graph("Phases", "The mean step, by part.", "s", {"{{part}}": part.format(_of())})),
        stacked(
            graph(
                "Wait against transfer",
                "Time in collectives. Wait is for a late rank; transfer is the network's.",
                "s",
                {"{{part}}": part.format(_of('part=~"wait|transfer"'))},
            )
        ),
        graph(
            "Input queues",
            "The share of batches that found a queue empty, or full. Empty starves the trainer.",
            "percentunit",
            {"{{queue}} {{state}}": f"max by (queue, state) (ticktrace_input_queue_ratio{_of()})"},
        ).max(1),
        graph(
            "Spans",
            "The mean time of the ten longest.",
            "s",
            {
                "{{name}}": "topk(10, "
                + parts.mean_seconds("ticktrace_span_duration_seconds", "name", _of('name!="step"'))
                + ")"
            },
        ),
        graph(
            "Events",
            "A trace has gaps where events are dropped.",
            "cps",
            {
                "recorded": f"sum(rate(ticktrace_events_total{_of()}[$__rate_interval]))",
                "dropped": f"sum(rate({dropped}[$__rate_interval]))",
            },
        ),
    ]
    whole = [web_link("Report", "report", "job"), web_link("Trace", "trace", "job")]
    at_point = web_link("Trace up to here", "trace", "job", parts.UP_TO_THE_POINT)
    seen = f"min(ticktrace_rank_last_seen_timestamp_seconds{_of()})"
    panels = [
        number("Ranks", "none", f"count(ticktrace_rank_steps_total{_of()})"),
        number("Step", "s", step),
        number(
            "Latest rank",
            "percentunit",
            f"max(ticktrace_rank_lateness_ratio{_of()})",
            WARNING_SHARE,
        ),
        number("Oldest heartbeat", "s", f"time() - {seen}", bad_from=60),
        listing(
            "Findings",
            "A row with no rank has no single culprit. The report has the evidence and advice.",
            {"": f"max by (kind, severity, rank, host) (ticktrace_finding{_of()})"},
        )
        .height(5)
        .no_value("none")
        .data_links([whole[0]]),
        _heat_map().links([*whole]),
        *(each.links([*whole]).data_links([at_point]) for each in graphs),
    ]
    job = (
        dashboard.QueryVariable("job")
        .label("Job")
        .datasource(parts.SOURCE)
        .query("label_values(ticktrace_streams, training_job)")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
    )
    return parts.board("job", "job", panels).with_variable(job).link(whole[0]).link(whole[1])
