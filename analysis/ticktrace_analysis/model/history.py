"""What is known of one attempt's past. The store and the live log both feed it, in pieces."""

import math
from collections import deque
from collections.abc import Callable, Container, Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ticktrace_analysis.errors import ErrorLog
from ticktrace_analysis.model import spans
from ticktrace_analysis.model.accounting import Accounting
from ticktrace_analysis.model.arrays import equals, map_texts, max_by_key, numbers
from ticktrace_analysis.model.cells import Cells, LastStep
from ticktrace_analysis.model.evidence import Evidence
from ticktrace_analysis.model.groups import CommunicationGroups
from ticktrace_analysis.model.last_spans import LastSpans
from ticktrace_analysis.model.parting import Partings
from ticktrace_analysis.model.parts import START_UP, Part, Trait, classify
from ticktrace_analysis.model.pauses import Pauses
from ticktrace_analysis.model.step_order import NEVER, StepOrder
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_schemas.rows import NO_STEP, Array, EventFlag, concat_rows
from ticktrace_schemas.status import OpenSpan, StreamStatus

# The columns of the store that `History.add` needs.
COLUMNS = [*spans.COLUMNS, "stream", "index", "host", "pid", "kind", "value"]

_MAX_CELLS = 1_000_000
_MIN_STEPS_KEPT = 64
_TREND_STEPS = 20_000
_MAX_UNSETTLED_SPANS = 5_000_000
_MAX_STEPLESS_SPANS = 200_000
_DEVICE_LAG_STEPS = 2  # A device's spans come so much later than their step's end.
_OPEN_STEP = np.dtype([(name, "i8") for name in ("rank", "start", "end", "step")])

# Takes some cells, and the nanoseconds of each part in each of them.
OnSteps = Callable[[Cells, dict[str, Array]], None]


def steps_that_fit(ranks: int, max_steps: int) -> int:
    """How many steps of so many ranks are kept in memory."""
    return min(max(_MAX_CELLS // max(ranks, 1), _MIN_STEPS_KEPT), max_steps)


class History:
    """Each rank's last steps, the typical rank's for longer, and the evidence beside them.

    Spans wait until their step is *settled*: complete on all ranks, and divided among its parts.
    Times are on each rank's own clock, and steps are known by their places in `order`.
    """

    def __init__(
        self,
        max_steps: int,
        *,
        has_gaps: bool = False,
        keeps_backlog: bool = False,
        on_steps: OnSteps | None = None,
    ) -> None:
        """Keeps `max_steps` steps, or as many as fit.

        With `has_gaps`, only some of the job's steps will be added.
        With `keeps_backlog`, steps that are settled together all stay until the next are.
        `on_steps` is given every step as it is settled, however few are kept.
        """
        self.errors = ErrorLog()
        self.order = StepOrder(has_gaps)
        self.groups = CommunicationGroups()
        self.evidence = Evidence(max_steps, self.order, self.errors)
        self.trend = StepTimes.join([])  # of the typical rank
        self.pauses = Pauses()
        self.last_spans = LastSpans()
        self.partings = Partings()
        self.uses_device = False
        self.has_communication = False
        self.has_waits = False  # Some communication is seen to block.
        self.seen_from_start: set[int] = set()  # the ranks whose first event has been added

        # By rank.
        self.last_step: dict[int, int] = {}  # that it has finished
        self.progress_ns: dict[int, int] = {}  # when its last span ended
        self.first_heard_ns: dict[int, int] = {}  # where its past is not known
        self._last_settled: dict[int, LastStep] = {}

        self._max_steps = max_steps
        self._keeps_backlog = keeps_backlog
        self._on_steps = on_steps
        self._longest_step_ns = 0
        self._settled_below: float = 0
        # Spans that may be of a step that begins a pass wait for that step's own span.
        self._undecided = np.zeros(0, spans.SPAN)
        self._unsettled = [np.zeros(0, spans.SPAN)]
        self._blocks: deque[StepTimes] = deque()

    def add(self, rows: pa.Table, trainers: Container[str]) -> None:
        """Takes rows of the store's table, each once. Only the `trainers`' spans count."""
        if not len(rows):
            return
        with self.errors.guard_source("spans"):
            self._add_spans(rows, trainers)
        self.evidence.add(rows)

    def catch_up(self, trainers: Iterable[StreamStatus]) -> None:
        """Takes the steps that are open in these heartbeats, once all before them is added."""
        open_steps = []
        for stream in trainers:
            # Only a number that is no higher than the last can begin a pass.
            if stream.has_ended or stream.step <= self.last_step.get(stream.rank, NO_STEP):
                open_steps += [
                    (stream.rank, span.start_ns, NEVER, span.step)
                    for span in self.open_spans(stream)
                    if span.step >= 0 and classify(span.category, span.name)[0] == Part.STEP
                ]
        with self.errors.guard_source("spans"):
            self.order.add(np.array(open_steps, _OPEN_STEP), self.seen_from_start)
            self._place_spans(self._undecided, is_final=True)
        self.evidence.catch_up()

    def settle(self, below: float) -> None:
        """Settles the steps whose places are below this. What comes for them later is left out."""
        if below == math.inf:
            self.catch_up(())
        elif len(self._undecided):
            below = min(below, int(self._undecided["step"].min()))

        unsettled = concat_rows(self._unsettled)
        step = unsettled["step"]
        due = unsettled.compress((step >= self._settled_below) & (step < below))
        stepless = unsettled.compress(step < 0)
        with self.errors.guard_source("steps"):
            stepless = self._account_for(due, stepless)
        self._settled_below = max(below, self._settled_below)
        later = unsettled.compress(step >= self._settled_below)
        self._unsettled = [stepless[-_MAX_STEPLESS_SPANS:], later[-_MAX_UNSETTLED_SPANS:]]

        first_kept = next((int(block.steps[0]) for block in self._blocks if len(block)), 0)
        self.evidence.settle(below, first_kept)

    def times(self) -> StepTimes:
        """The steps that are kept."""
        if len(self._blocks) != 1:
            self._blocks = deque([StepTimes.join(self._blocks)])
        return self._blocks[0]

    def open_spans(self, stream: StreamStatus) -> list[OpenSpan]:
        """The spans of a stream's last heartbeat, and those that it left unfinished at its end."""
        if not stream.has_ended:
            return stream.open_spans
        return [*self.last_spans.unfinished(stream), *stream.open_spans]

    def finished_below(self, last_steps: Iterable[int]) -> int:
        """A place below which ranks with these last steps have finished, also on their devices."""
        lag = _DEVICE_LAG_STEPS if self.uses_device else 0
        return min(last_steps, default=-1) + 1 - lag

    @property
    def usual_step_ns(self) -> float:
        """The median of the last 100 settled steps, or before the first the longest one seen."""
        recent = self.trend.during(slice(-100, None))
        return float(np.median(recent.step_ns)) if len(recent) else self._longest_step_ns

    def _add_spans(self, rows: pa.Table, trainers: Container[str]) -> None:
        is_of_trainer = map_texts(rows["stream"], trainers.__contains__)
        is_first_event = is_of_trainer & (numbers(rows["index"]) == 0)
        self.seen_from_start.update(numbers(rows["rank"])[is_first_event].tolist())

        is_span = equals(rows["kind"], "span")
        is_unfinished = is_span & (numbers(rows["flags"]) & EventFlag.UNFINISHED > 0)
        if is_unfinished.any():
            self.last_spans.add_unfinished(rows.filter(is_unfinished))
        is_finished = is_span & ~is_unfinished
        if (is_finished & is_of_trainer).any():
            self._add_finished(rows.filter(is_finished & is_of_trainer))
        # A rank becomes a trainer only when it joins the others.
        if (is_finished & ~is_of_trainer).any():
            is_start_up = is_finished & ~is_of_trainer & equals(rows["category"], START_UP)
            if is_start_up.any():
                self.last_spans.add(rows.filter(is_start_up))

    def _add_finished(self, rows: pa.Table) -> None:
        self.last_spans.add(rows)
        new = spans.read(rows, self.groups)
        part = new["part"]

        # A thread that logs or polls goes on through a hang, and may set off the collector.
        is_on_main_thread = new["tid"] == numbers(rows["pid"])
        is_progress = (part != Part.GC) & ((part != Part.NONE) | is_on_main_thread)
        _raise_to(self.progress_ns, new["rank"][is_progress], new["end"][is_progress])

        is_communication = part >= Part.COLLECTIVE
        self.groups.note_finished(new.compress(is_communication))
        self.has_communication |= bool(is_communication.any())
        self.has_waits |= bool((is_communication & (new["traits"] & Trait.ASYNC == 0)).any())
        self.uses_device |= bool((new["traits"] & Trait.ON_DEVICE).any())

        is_numbered = new["step"] >= 0
        steps = new.compress((part == Part.STEP) & is_numbered)
        lengths_ns = steps["end"] - steps["start"]
        self._longest_step_ns = int(lengths_ns.max(initial=self._longest_step_ns))
        self.order.add(steps, self.seen_from_start)

        counted = new.compress((part != Part.NONE) & ((part != Part.STEP) | is_numbered))
        if len(self._undecided):
            counted = concat_rows([self._undecided, counted])
        self._place_spans(counted, is_final=False)

    def _place_spans(self, new: Array, is_final: bool) -> None:
        """Replaces the spans' step numbers by places, and lets them wait to be settled."""
        is_undecided = np.zeros(len(new), bool)
        if not is_final:
            is_undecided = self.order.is_undecided(new["rank"], new["step"], new["start"])
            is_undecided &= new["part"] != Part.STEP
        self._undecided = new.compress(is_undecided)
        if is_undecided.any():
            new = new.compress(~is_undecided)

        new["step"] = self.order.places(new["rank"], new["step"], new["start"])
        is_step_without_place = (new["part"] == Part.STEP) & (new["step"] < 0)
        if is_step_without_place.any():
            new = new.compress(~is_step_without_place)
        is_step = new["part"] == Part.STEP
        _raise_to(self.last_step, new["rank"][is_step], new["step"][is_step])
        self._unsettled.append(new)

    def _account_for(self, due: Array, stepless: Array) -> Array:
        """Divides the due steps among their parts. Returns the stepless spans that are later."""
        step_spans = due.compress(due["part"] == Part.STEP)
        if not len(step_spans):
            return stepless
        cells = Cells(step_spans, self._last_settled)
        self._last_settled |= cells.last_steps()
        adopted, later = cells.adopt(stepless)
        accounting = Accounting(cells, concat_rows([due, adopted]))
        self.partings.add(cells, due)
        self.groups.note_use(accounting.communication())

        ns_by_part = accounting.divide()
        self.pauses.take_lone_rollouts(cells, ns_by_part)
        if self._on_steps:
            self._on_steps(cells, ns_by_part)
        block = StepTimes.of(cells, ns_by_part, self.pauses.step_ns_without(cells, ns_by_part))
        self.pauses.note_ranks(block)
        self._keep(replace(block, numbers=self.order.numbers(block.steps)))
        return later

    def _keep(self, block: StepTimes) -> None:
        """Adds newly settled steps, and lets go of the oldest."""
        trend = StepTimes.join([self.trend, block.typical_rank()])
        self.trend = trend.during(slice(-max(_TREND_STEPS, self._max_steps), None))

        self._blocks.append(block)
        max_steps = steps_that_fit(len(self.last_step), self._max_steps)
        if self._keeps_backlog:
            max_steps = max(max_steps, len(block))
        excess = sum(map(len, self._blocks)) - max_steps
        while excess > 0:
            oldest = self._blocks.popleft()
            if len(oldest) > excess:
                self._blocks.appendleft(oldest.during(slice(excess, None)))
            excess -= len(oldest)


def _raise_to(by_rank: dict[int, int], ranks: Array, values: Array) -> None:
    """Raises each rank's entry to the greatest of its values."""
    for rank, value in max_by_key(ranks, values).items():
        by_rank[rank] = max(value, by_rank.get(rank, value))
