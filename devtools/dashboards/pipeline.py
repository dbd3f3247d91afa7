"""The dashboard of ticktrace itself, which shows whether it keeps up or loses anything."""

from grafana_foundation_sdk.builders import dashboard

from devtools.dashboards import parts
from devtools.dashboards.parts import graph, stacked, stat_panel

_LAG = "max by (stage, partition) (ticktrace_worker_lag_records)"


def _rate(metric: str, by: str = "stage") -> str:
    return f"sum by ({by}) (rate(ticktrace_{metric}_total[$__rate_interval]))"


def _stored_rate(metric: str) -> str:
    """The store's counters rise only at a commit, which comes every five minutes."""
    return f"sum(rate(ticktrace_store_{metric}_total[15m]))"


def board() -> dashboard.Dashboard:
    """Builds the pipeline dashboard."""
    # `serve` is one process for every stage, so only one of them is taken.
    main_stages = 'ticktrace_worker_records_total{stage!~"steps|conclude"}'
    one_stage = f"topk by (job, instance) (1, 0 * {main_stages} + 1)"
    memory = f"process_resident_memory_bytes * on (job, instance) group_left (stage) {one_stage}"
    panels = [
        stat_panel("Events stored", "cps", _stored_rate("rows")),
        stat_panel("Lag, in records", "short", f"sum({_LAG})", bad_from=1000),
        stat_panel(
            "Events missing", "short", "sum(ticktrace_events_missing) or vector(0)", bad_from=1
        ),
        stat_panel("Active Prometheus sinks", "none", "sum(ticktrace_sink_active)"),
        graph(
            "Lag",
            "Unread records. If it rises, add replicas.",
            "short",
            {"{{stage}}": f"sum by (stage) ({_LAG})"},
        ),
        graph("Throughput", "Events.", "cps", {"{{stage}}": _rate("worker_events")}),
        stacked(
            graph(
                "CPU",
                "Cores, without the Kafka client's threads. A replica uses one at the most.",
                "short",
                {"{{stage}}": _rate("worker_cpu_seconds")},
            )
        ),
        graph(
            "Memory",
            "Of the largest replica.",
            "bytes",
            {"{{stage}}": f"max by (stage) ({memory})"},
        ),
        graph(
            "Loss",
            "Events that found no room on their host, or in the Prometheus sink's series.",
            "cps",
            {
                "dropped on hosts": _rate("events_dropped", ""),
                "past a cap: {{limit}}": _rate("series_overflow", "limit"),
            },
        ),
        graph(
            "Passed over",
            "Since each worker started. No rate would show what it found before its first scrape.",
            "short",
            {
                "expired: {{stage}}": "sum by (stage) (ticktrace_worker_expired_records_total)",
                "dead letters: {{stage}}": "sum by (stage) (ticktrace_worker_bad_records_total)",
                "damaged files": "sum(ticktrace_store_damaged_files_total)",
            },
        ),
        graph(
            "Failures",
            "Calls to Kafka or the store that failed, and consumers that were replaced.",
            "cps",
            {
                "retries: {{stage}}": _rate("worker_retries"),
                "restarts: {{stage}}": _rate("worker_restarts"),
            },
        ),
        graph(
            "Flow halves",
            "Starts and ends that wait in the window, and those let go in the last five minutes.",
            "short",
            {
                "held": "sum(ticktrace_pair_held_halves)",
                "unpaired": "sum(increase(ticktrace_pair_unpaired_halves_total[5m]))",
                "evicted": "sum(increase(ticktrace_pair_evicted_halves_total[5m]))",
            },
        ),
        graph(
            "Steps stored",
            "Summaries of a rank's step, over the last 15 minutes.",
            "cps",
            {"all": _stored_rate("steps")},
        ),
        graph(
            "Spans of open steps",
            "What `summarize` holds, and what it let go at its cap in the last five minutes.",
            "short",
            {
                "held": "sum(ticktrace_summarize_held_spans)",
                "evicted": "sum(increase(ticktrace_summarize_evicted_spans_total[5m]))",
            },
        ),
        graph(
            "Spools",
            "What waits on training hosts for Kafka, where their shippers are scraped.",
            "bytes",
            {"all": "sum(ticktrace_spool_bytes)", "largest": "max(ticktrace_spool_bytes)"},
        ),
    ]
    return parts.board("pipeline", "pipeline", panels)
