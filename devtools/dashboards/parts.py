"""What the dashboards are made of."""

from collections.abc import Iterable, Mapping
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = styles.DataSourceRef(type_val="prometheus", uid="${datasource}")
WEB = "http://localhost:9465"  # The chart puts `web.url` in its place.
RANGE = "from=${__from}&to=${__to}"
UP_TO_THE_POINT = "to=${__value.time}&last=30s"


def board(name: str, title: str, panels: Iterable[Any]) -> dashboard.Dashboard:
    made = (
        dashboard.Dashboard(f"ticktrace: {title}")
        .uid(f"ticktrace-{name}")
        .tags(["ticktrace"])
        .time("now-15m", "now")
        .refresh("10s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(dashboard.ConstantVariable("web").value(WEB))
        .link(
            dashboard.DashboardLink("ticktrace")
            .type(models.DashboardLinkType.DASHBOARDS)
            .tags(["ticktrace"])
            .keep_time(True)
            .include_vars(True)
        )
    )
    for panel in panels:
        made.with_panel(panel.datasource(SOURCE))
    return made


def link(title: str, url: str) -> dashboard.DashboardLink:
    made = dashboard.DashboardLink(title).type(models.DashboardLinkType.LINK)
    return made.url(url).target_blank(True)


def web_link(title: str, page: str, job: str, selection: str = RANGE) -> dashboard.DashboardLink:
    """`job` is the Grafana variable that has its name."""
    return link(title, f"${{web:raw}}/{page}?job=${{{job}:percentencode}}&{selection}")


def queries(by_legend: Mapping[str, str]) -> list[Any]:
    return [
        prometheus.Dataquery().datasource(SOURCE).ref_id(letter).expr(expr).legend_format(legend)
        for letter, (legend, expr) in zip(ascii_uppercase, by_legend.items(), strict=False)
    ]


def thresholds(base: str, steps: Mapping[float, str]) -> dashboard.ThresholdsConfig:
    levels = [models.Threshold(value, color) for value, color in [(None, base), *steps.items()]]
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(levels)


def graph(title: str, about: str, unit: str, by_legend: Mapping[str, str]) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST)
    return (
        timeseries.Panel()
        .title(title)
        .description(about)
        .span(12)
        .height(8)
        .unit(unit)
        .min(0)
        .legend(legend.placement(styles.LegendPlacement.BOTTOM))
        .targets([query.range() for query in queries(by_legend)])
    )


def stacked(panel: timeseries.Panel) -> timeseries.Panel:
    return panel.fill_opacity(60).stacking(common.StackingConfig().mode(styles.StackingMode.NORMAL))


def number(title: str, unit: str, expr: str, bad_from: float | None = None) -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .span(6)
        .height(4)
        .unit(unit)
        .thresholds(thresholds("text", {} if bad_from is None else {bad_from: "red"}))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .targets([query.instant() for query in queries({title: expr})])
    )


def listing(title: str, about: str, by_column: Mapping[str, str]) -> table.Panel:
    """A row for each set of labels. A lone query shows only those, and no value."""
    names = {f"Value #{letter}": name for letter, name in zip(ascii_uppercase, by_column)}  # noqa: B905
    columns = {"excludeByName": {"Time": True, "Value": True}, "renameByName": names}
    return (
        table.Panel()
        .title(title)
        .description(about)
        .span(24)
        .height(6)
        .targets([query.instant().format(PromQueryFormat.TABLE) for query in queries(by_column)])
        .with_transformation(models.DataTransformerConfig("merge", options={}))
        .with_transformation(models.DataTransformerConfig("organize", options=columns))
    )


def mean_seconds(histogram: str, by: str, labels: str = "") -> str:
    total, count = (
        f"sum by ({by}) (rate({histogram}_{part}{labels}[$__rate_interval]))"
        for part in ("sum", "count")
    )
    return f"{total} / ({count} > 0)"
