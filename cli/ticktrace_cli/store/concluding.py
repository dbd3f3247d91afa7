"""The worker that concludes the attempts that are over."""

from collections.abc import Callable, Iterable

from ticktrace_cli.store.visiting import VisitingWorker
from ticktrace_query._concluding import conclude
from ticktrace_settings.settings import Settings
from ticktrace_store.agenda import Agenda
from ticktrace_store.layout import JobFolder

_PERIOD_SECONDS = 86_400  # in which it notices summaries that someone has removed


class ConcludingWorker(VisitingWorker):
    """Looks at a job when it has changed, and when a running attempt may have fallen silent."""

    def __init__(self, settings: Settings) -> None:
        super().__init__("conclude", Agenda(settings.open_store(), _PERIOD_SECONDS))
        self._settings = settings

    def visit(self, jobs: Iterable[JobFolder], is_flushed: bool, check: Callable[[], None]) -> None:
        for job in jobs:
            check()
            with self.despite_failure(job):
                seconds = conclude(self._settings, job, is_flushed, lambda done, total: check())
                self.agenda.bring_forward(job, seconds)
