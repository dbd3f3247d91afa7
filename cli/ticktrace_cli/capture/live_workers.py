"""The workers that diagnose running jobs: a sink, and beside it automatic capture if that is on."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ticktrace_cli.workers.group import Runnable
from ticktrace_settings.settings import Settings

if TYPE_CHECKING:
    from ticktrace_analysis.live.capture_plans import CaptureExchange


def with_auto_capture(
    settings: Settings,
    make_sink: Callable[["CaptureExchange | None"], Runnable],
    captures_per_hour: int,
    only_run: str | None = None,
) -> list[Runnable]:
    """The sink, and unless the budget is 0 the worker that takes the captures which it plans."""
    if not captures_per_hour:
        return [make_sink(None)]
    from ticktrace_analysis.live.capture_plans import CaptureExchange
    from ticktrace_cli.capture.automatic import AutoCapturer

    exchange = CaptureExchange()
    capturer = AutoCapturer(settings.open_log(), exchange, captures_per_hour, only_run)
    return [make_sink(exchange), capturer]
