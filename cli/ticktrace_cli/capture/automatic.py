"""The worker that takes a capture when a straggler or a slowdown is found, one at a time."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing

from ticktrace._shared.capture_settings import CaptureSettings
from ticktrace_analysis.live import capture_results
from ticktrace_analysis.live.capture_plans import CaptureExchange, CapturePlan
from ticktrace_cli.capture.budget import AutomaticCapture, CaptureBudget
from ticktrace_cli.capture.options import CaptureOptions
from ticktrace_cli.capture.profile_follower import ProfileFollower
from ticktrace_cli.capture.request import LEAD_SECONDS, RequestTracker
from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.metrics import Sample
from ticktrace_transport.log import Log
from ticktrace_transport.stats import WorkerStats, logger

_TURN_SECONDS = 1.0
_SECONDS_AFTER_ERROR = 30
_MAX_SEARCH_SECONDS = 15
_SECONDS_TO_SAVE = 90  # and to ship
_STEPS_OF_LEAD = 4


class AutoCapturer:
    """Carries out the plans of a sink. Nothing that goes wrong here stops the workers beside it."""

    def __init__(
        self, log: Log, exchange: CaptureExchange, per_hour: int, only_run: str | None = None
    ) -> None:
        """With `only_run`, it leaves the jobs of other runs on the same log alone."""
        self.stats = WorkerStats("auto-capture")
        self.stats.is_ready = True
        self._log = log
        self._exchange = exchange
        self._budget = CaptureBudget(log, per_hour)
        self._only_run = only_run
        self._stop = threading.Event()
        self._next_check_at = 0.0
        self._has_yielded = False

    def run(self, stop: threading.Event, drain: bool = False) -> None:
        """Works until `stop` is set."""
        self._stop = stop
        with closing(self._log):
            while not stop.wait(_TURN_SECONDS):
                self.stats.mark_alive()
                try:
                    self._take_turn()
                except Exception as error:
                    self.stats.warn("failed", f"no capture can be taken: {error}")
                    stop.wait(_SECONDS_AFTER_ERROR)

    def samples(self) -> Iterator[Sample]:
        """It has no metrics."""
        return iter(())

    def _take_turn(self) -> None:
        plans = self._exchange.plans()
        plans = [plan for plan in plans if self._only_run in (None, plan.targets[0].run)]
        if plans:
            self._budget.catch_up(_now_ms())
        for plan in plans:
            if self._budget.allows(plan.incident.job, plan.fault, _now_ms()):
                with closing(
                    ProfileFollower(self._log, plan.incident.job, plan.targets)
                ) as follower:
                    self._capture(plan, follower)
                return

    def _capture(self, plan: CapturePlan, follower: ProfileFollower) -> None:
        job = plan.incident.job
        capture = AutomaticCapture(plan.fault, _now_ms())
        self._has_yielded = False

        def is_called_off() -> bool:
            return self._is_called_off(job, capture)

        def knows_pace() -> bool:
            return all(follower.paces[each.stream].is_known for each in plan.targets)

        search_seconds = _MAX_SEARCH_SECONDS + plan.step_seconds
        if not follower.read_until(lambda: knows_pace() or is_called_off(), search_seconds):
            raise RetryLater(f"job {job!r} has not reported its steps in {search_seconds:.0f} s")
        for attempt, lead_seconds in enumerate(LEAD_SECONDS):
            if is_called_off():
                return
            options = _options(plan, lead_seconds)
            request = RequestTracker(
                self._log,
                follower,
                options,
                plan.targets,
                lead_seconds,
                capture.request_id(attempt),
            )
            follower.gather(request.recording.steps[0])
            request.run(is_called_off)
            if not request.needs_later_steps:
                break
        if not is_called_off():
            self._conclude(plan, request, follower)

    def _is_called_off(self, job: str, capture: AutomaticCapture) -> bool:
        self.stats.mark_alive()
        if time.monotonic() >= self._next_check_at:
            self._next_check_at = time.monotonic() + _TURN_SECONDS
            self._budget.catch_up(_now_ms())
            self._has_yielded |= self._budget.must_yield(job, capture, _now_ms())
        return self._has_yielded or self._stop.is_set()

    def _conclude(
        self, plan: CapturePlan, request: RequestTracker, follower: ProfileFollower
    ) -> None:
        profiles = follower.profiles
        problems = request.problems()
        if not all(profile.is_whole for profile in profiles.values()):
            problems.append("it has too many spans to compare")
        self_ns = {} if problems else {rank: each.self_ns() for rank, each in profiles.items()}
        if not (problems or all(self_ns.values())):
            problems.append("the job runs neither PyTorch nor MindSpore")
        if problems:
            job = plan.incident.job
            logger.warning("the automatic capture of %r adds nothing: %s", job, "; ".join(problems))
            return
        # There are fewer than were asked for where step numbers have begun again.
        recorded = {step for profile in profiles.values() for step in profile.steps}
        steps = min(recorded), max(recorded)
        result = capture_results.compare(self_ns, steps, plan.step_seconds * 1e9)
        self._exchange.deliver(plan.incident, result)


def _options(plan: CapturePlan, lead_seconds: float) -> CaptureOptions:
    steps_seconds = (_STEPS_OF_LEAD + plan.step_count) * plan.step_seconds
    return CaptureOptions(
        job=plan.incident.job,
        attempt=None,
        recording=CaptureSettings(with_stack=plan.with_frames),
        step_count=plan.step_count,
        timeout_seconds=lead_seconds + steps_seconds + _SECONDS_TO_SAVE,
        outputs=[],
    )


def _now_ms() -> int:
    return time.time_ns() // 10**6
