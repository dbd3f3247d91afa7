"""What `run` does beside its command: it keeps a shipper and the workers going, then stores all."""

import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

from ticktrace._shared import ring_folder
from ticktrace_analysis.model.attempts import numbered
from ticktrace_cli.capture.live_workers import with_auto_capture
from ticktrace_cli.run import slurm, tasks
from ticktrace_cli.workers import claiming, wiring
from ticktrace_cli.workers.pipeline import Pipeline
from ticktrace_cli.workers.wiring import RollingFormat
from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.messages import EVERY_JOB
from ticktrace_settings.settings import Settings
from ticktrace_shipper.backlog import Backlog
from ticktrace_shipper.folder import ring_names
from ticktrace_shipper.lock import describe_shipper
from ticktrace_shipper.outage import last_log_line, outage_cause
from ticktrace_shipper.ring_file import RingFile

NOT_STORED = "the trace is not stored: "

_MAX_SHIP_SECONDS = 20
_MAX_SHIP_SECONDS_WITH_CAPTURE = 240
_OUTAGE_SECONDS = 0.5  # after which the shipper says that the log is away
_MAX_SECONDS_FOR_OTHER_TASKS = 10
_MAX_SECONDS_AFTER_OWN_FAILURE = 3  # The other tasks may go on until this one has ended.
_OTHER_TASKS_POLL_SECONDS = 0.3
_STORE_AFTER_SIGTERM_SECONDS = (*range(2, 30, 2), *range(30, 910, 10))


class TracePlan(NamedTuple):
    """How a command is to be traced."""

    run_id: str
    job: str | None
    files: RollingFormat
    waits_for_store: bool
    # The tracer's last call. It takes, for each of the run's jobs, the name of its last attempt.
    on_end: Callable[[dict[str, str]], None] | None = None
    captures_per_hour: int = 0  # of automatic ones


def trace(settings: Settings, plan: TracePlan, launcher: Connection) -> None:
    """The tracer's whole work.

    It sends the launcher the settings for the command, and works until it is sent the exit code.
    From then on each message to the launcher says that it is making progress.
    """

    def report_progress() -> None:
        launcher.send(None)

    with ExitStack() as stack:
        settings = stack.enter_context(claiming.claimed_for_job(settings))
        launcher.send(settings)
        rings = _RingWatcher(settings, plan.run_id)
        watch = partial(wiring.incident_watch, settings)
        live_workers = None
        if not settings.brokers:
            live_workers = with_auto_capture(settings, watch, plan.captures_per_hour, plan.run_id)
        pipeline = Pipeline(settings, plan.files, live_workers=live_workers)
        stack.enter_context(closing(pipeline))
        had_sigterm = _work_until_told(launcher, rings, None if settings.brokers else pipeline)
        has_failed_alone = launcher.recv() != 0 and not had_sigterm
        rings.wait_until_shipped(report_progress)
        slurm.drain_nodes(settings, plan.files, report_progress)
        # A script may name its own job, and end before its ring is seen here.
        named = {plan.job} if plan.job else set()
        jobs = rings.all_jobs | named if settings.brokers else {EVERY_JOB}
        pipeline.flush(jobs, plan.waits_for_store, on_progress=report_progress)
        task = tasks.own_number()
        if plan.waits_for_store and task == 0:
            _wait_for_other_tasks(settings, plan.run_id, has_failed_alone, report_progress)
            pipeline.flush(jobs, wait=True, on_progress=report_progress)
        # What a later task finds in a part of the ranks must not replace what is found in all.
        if plan.waits_for_store and (not task or tasks.have_all_stored(settings, plan.run_id)):
            unseen = pipeline.stored_jobs - rings.all_jobs
            pipeline.conclude(rings.jobs_of_run | named | unseen, report_progress)
    if plan.on_end and not task:
        plan.on_end({job: rings.last_attempt(job) for job in rings.jobs_of_run | named})


def _work_until_told(launcher: Connection, rings: "_RingWatcher", own: Pipeline | None) -> bool:
    """Returns whether SIGTERM has come. From then on it stores often, since SIGKILL may follow."""
    sigterms_at: list[float] = []
    signal.signal(signal.SIGTERM, lambda number, frame: sigterms_at.append(time.monotonic()))
    delays = list(_STORE_AFTER_SIGTERM_SECONDS)
    while not launcher.poll(0.1):
        rings.poll()
        if own and sigterms_at and delays and time.monotonic() >= sigterms_at[0] + delays[0]:
            del delays[0]
            own.flush({EVERY_JOB}, wait=False)
    return bool(sigterms_at)


def _wait_for_other_tasks(
    settings: Settings, run_id: str, has_failed_alone: bool, on_wait: Callable[[], None]
) -> None:
    seconds = _MAX_SECONDS_AFTER_OWN_FAILURE if has_failed_alone else _MAX_SECONDS_FOR_OTHER_TASKS
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not tasks.have_all_stored(settings, run_id):
        on_wait()
        time.sleep(_OTHER_TASKS_POLL_SECONDS)


class _RingWatcher:
    """Notes the jobs in a ring folder, and keeps a shipper on it, which a bare library cannot."""

    def __init__(self, settings: Settings, run_id: str) -> None:
        self.all_jobs: set[str] = set()  # Other runs may share the folder.
        self.jobs_of_run: set[str] = set()
        self._run_id = run_id
        self._folder = settings.ring_dir
        self._spool = settings.spool
        self._environment = settings.environment()
        self._is_shipper_external = bool(settings.brokers) and ring_folder.shipper_is_external()
        self._names: set[str] = set()
        self._not_training: dict[str, RingFile] = {}  # this run's, by file name
        self._trainer_counts: Counter[tuple[str, int]] = Counter()  # this run's, by job and rank

    def poll(self) -> None:
        """Looks at the folder once."""
        with suppress(OSError):  # The job has said what is wrong with the folder.
            known = self._names
            self._names = ring_names(self._folder)
            if self._names and not self._is_shipper_external:
                ring_folder.ensure_shipper(str(self._folder), self._environment)
            for name in self._names - known:
                with suppress(ValueError, KeyError):
                    self._note_ring(name, RingFile(self._folder / name))
        for name, ring in list(self._not_training.items()):
            if ring.is_trainer:
                self._trainer_counts[ring.identity["job"], ring.identity["rank"]] += 1
            if ring.is_trainer or name not in self._names:
                del self._not_training[name]

    def last_attempt(self, job: str) -> str:
        """The name of a job's last attempt. Each of a rank's trainers is in one of its own."""
        counts = (count for (name, _), count in self._trainer_counts.items() if name == job)
        return numbered(self._run_id, max(counts, default=1))

    def wait_until_shipped(self, on_wait: Callable[[], None]) -> None:
        """Raises RetryLater after too long, or as soon as the shipper finds the log away."""
        backlog = Backlog(self._folder, self._spool)
        max_seconds = _MAX_SHIP_SECONDS_WITH_CAPTURE if backlog.captures else _MAX_SHIP_SECONDS
        began = time.monotonic()
        while not backlog.is_shipped():
            waited_seconds = time.monotonic() - began
            cause = outage_cause(self._folder) if waited_seconds >= _OUTAGE_SECONDS else None
            if cause:
                shipper = describe_shipper(self._folder)
                raise RetryLater(f"{cause}; {shipper} keeps the events, and goes on trying")
            if waited_seconds >= max_seconds:
                raise RetryLater(
                    f"events are still in {self._folder} or {self._spool}, where the shipper"
                    f" keeps trying; it last said: {last_log_line(self._folder) or 'nothing'}"
                )
            on_wait()
            self.poll()
            time.sleep(0.02)

    def _note_ring(self, name: str, ring: RingFile) -> None:
        self.all_jobs.add(ring.identity["job"])
        if ring.identity.get("run") == self._run_id:
            self.jobs_of_run.add(ring.identity["job"])
            self._not_training[name] = ring
