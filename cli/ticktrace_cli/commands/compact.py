"""`ticktrace compact`."""

from typing import Annotated

import typer

from ticktrace_cli.commands import flags
from ticktrace_cli.commands.flags import with_settings
from ticktrace_settings.settings import Settings


@with_settings
def compact(
    settings: Settings,
    job: Annotated[str | None, typer.Option(help="Default: every job.")] = None,
    retention: flags.Retention = None,
    summary_retention: flags.SummaryRetention = None,
) -> None:
    """Merge the store's small files, and bring its summaries and its catalogue up to date.

    `serve` and `sink traces` do all this by themselves. It is safe beside them.
    """
    from ticktrace_cli.store import compacting

    compacting.compact(settings, job, retention, summary_retention)
