"""What is known of one attempt's past. The store and the live log both feed it, in pieces."""

import math
from collections.abc import Callable, Container, Iterable

import numpy as np
import pyarrow as pa

from ticktrace_analysis.errors import ErrorLog
from ticktrace_analysis.model import event_rows, spans, transfer
from ticktrace_analysis.model.arrays import distinct, equals, map_texts, max_by_key, numbers
from ticktrace_analysis.model.early_pace import EarlyPace
from ticktrace_analysis.model.evidence import Evidence
from ticktrace_analysis.model.evidence.captured_steps import CapturedSteps
from ticktrace_analysis.model.gradient_exchange import GradientExchange
from ticktrace_analysis.model.grid import Grid
from ticktrace_analysis.model.groups import CommunicationGroups
from ticktrace_analysis.model.last_spans import STILL_NS, LastSpans
from ticktrace_analysis.model.layout import Layout
from ticktrace_analysis.model.matching import MatchedCalls
from ticktrace_analysis.model.parting import Partings
from ticktrace_analysis.model.parts import START_UP, Part, Trait, classify
from ticktrace_analysis.model.pauses import Pauses
from ticktrace_analysis.model.step_order import NEVER, StepOrder
from ticktrace_analysis.model.step_times import StepTimes, StepWindow
from ticktrace_analysis.model.traffic import Traffic
from ticktrace_analysis.model.waiting_steps import PlacedSteps, WaitingSteps
from ticktrace_schemas import resources
from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import NO_STEP, Array, EventFlag
from ticktrace_schemas.sparse import SparseTable
from ticktrace_schemas.status import OpenSpan, StreamStatus
from ticktrace_schemas.steps import QUEUE_COUNTS, StepFlag, Steps

_MAX_CELLS = 1_000_000
_MIN_STEPS_KEPT = 64
_TREND_STEPS = 20_000
_STEPS_FOR_GROUP_USE = 512  # of those that are settled together
_ROWS_FOR_FINISHED_CALLS = 512  # of each rank, among those that are added together
_LAYOUT_GROWTH = 1.5  # The layout is worked out again when the steps have grown by this factor.
_PASSES = ("forward_passes", "backward_passes")
_COUNTS = (*QUEUE_COUNTS, *resources.COLUMNS)  # the columns that become layers as they are
_OPEN_STEP = np.dtype([(name, "i8") for name in ("rank", "start", "end", "step")])

# Takes some settled rows, and by key of a `StepTimes` the nanoseconds in each of them.
OnSteps = Callable[[PlacedSteps, dict[str, Array]], None]


class History:
    """Each rank's last steps, the typical rank's for longer, and the evidence beside them.

    A row waits until its step is *settled*: complete on all ranks, which tells wait from transfer.
    Times are on each rank's own clock, and steps are known by their places in `order`.
    """

    def __init__(
        self,
        max_steps: int | None = None,
        *,
        has_gaps: bool = False,
        on_steps: OnSteps | None = None,
    ) -> None:
        """Keeps `max_steps` steps or as many as fit, and any that were settled together; or all.

        With `has_gaps`, only some of the job's steps will be added.
        `on_steps` is given every step as it is settled, and then none is kept.
        """
        self.errors = ErrorLog()
        self.order = StepOrder(has_gaps)
        self.groups = CommunicationGroups()
        self.evidence = Evidence(max_steps or NEVER, self.order, self.errors)
        self.steps = StepWindow()
        self.pauses = Pauses()
        self.last_spans = LastSpans()
        self.partings = Partings()
        self.traffic = Traffic()
        self.gradient_exchange = GradientExchange()
        self.early_pace = EarlyPace()
        self.uses_device = False
        self.has_communication = False
        self.has_waits = False  # Some communication is seen to block.
        self.seen_from_start: set[int] = set()  # the ranks whose first event has been added

        # Of the steps that have been settled.
        self.first_place: int | None = None
        self.first_wall_ns = 0.0
        self.wall_ns = 0.0  # of them all

        # By rank.
        self.last_step: dict[int, int] = {}  # that it has finished
        self.progress_ns: dict[int, int] = {}  # when its last span ended
        self.first_heard_ns: dict[int, int] = {}  # where its past is not known

        self._max_steps = max_steps
        self._on_steps = on_steps
        self._trend = StepWindow()
        self._waiting = WaitingSteps()
        self._longest_step_ns = 0
        self._settled_count = 0
        self._layout: tuple[tuple[int, int], int, Layout] | None = None

    def add_steps(self, steps: Steps) -> None:
        """Takes the trainers' summaries, each once, and those of one rank in their order."""
        if len(steps):
            with self.errors.guard_source("steps"):
                self._add_steps(steps)

    def add_evidence(self, rows: pa.Table, trainers: Container[str]) -> None:
        """Takes the events that `summaries.relevance` passes on, each once, after their steps."""
        if len(rows):
            is_first = map_texts(rows["stream"], trainers.__contains__) & (
                numbers(rows["index"]) == 0
            )
            self.seen_from_start.update(numbers(rows["rank"])[is_first].tolist())
            self.evidence.add(rows)

    def add_last_spans(
        self, rows: pa.Table, trainers: Container[str], batch: Batch | None = None
    ) -> None:
        """Takes events that may show where ranks stand. Any may have come before.

        A `batch` of the same events spares reading their arguments again.
        """
        if len(rows):
            with self.errors.guard_source("spans"):
                self._add_last_spans(rows, trainers, batch)

    def catch_up(self, trainers: Iterable[StreamStatus]) -> None:
        """Takes the steps that are open in these heartbeats, once all before them is added."""
        open_steps = []
        for stream in trainers:
            # Only a number that is no higher than the last can begin a pass.
            may_go_back = stream.step <= self.last_step.get(stream.rank, NO_STEP)
            if stream.has_ended or (may_go_back and self._stands_still(stream)):
                open_steps += [
                    (stream.rank, span.start_ns, NEVER, span.step)
                    for span in self.open_spans(stream)
                    if span.step >= 0 and classify(span.category, span.name)[0] == Part.STEP
                ]
        steps = np.array(open_steps, _OPEN_STEP)
        with self.errors.guard_source("spans"):
            self.order.add(
                {name: steps[name] for name in _OPEN_STEP.names or ()}, self.seen_from_start
            )
        self.evidence.catch_up()

    def settle(self, below: float) -> None:
        """Settles the steps whose places are below this. What comes for them later is left out."""
        if below == math.inf:
            self.catch_up(())
        due = list(self._waiting.take_below(below))
        if not self._on_steps:
            due = list(self.evidence.get(CapturedSteps).leave_out(due))
        count_before = self._settled_count
        for placed in due:
            with self.errors.guard_source("steps"):
                self._settle(placed)
        if self._max_steps and due:
            fitting = max(_MAX_CELLS // len(self.last_step), _MIN_STEPS_KEPT)
            backlog = self._settled_count - count_before
            self.steps.keep_last(max(min(self._max_steps, fitting), backlog))
            self._trend.keep_last(_TREND_STEPS)
        self.evidence.settle(below, self.steps.first_place)

    def keep_last(self, count: int) -> None:
        """Lets go of all settled steps but the last so many."""
        self.steps.keep_last(count)
        self._trend.keep_last(count)

    @property
    def late_rows(self) -> int:
        """How many rows have come after their steps were settled, and are left out."""
        return self._waiting.late_row_count

    @property
    def waiting_rows(self) -> int:
        """How many rows wait to be settled."""
        return self._waiting.row_count

    @property
    def trend(self) -> StepTimes:
        """The steps of the typical rank."""
        return self._trend.times()

    def times(self) -> StepTimes:
        """The steps that are kept."""
        return self.steps.times()

    def layout(self) -> Layout:
        """How the attempt is parallel. That rarely changes, and takes long for a large job."""
        size = len(self.groups.all), len(self.groups.members.keys)
        if self._layout:
            known_size, known_count, layout = self._layout
            if size == known_size and self._settled_count <= _LAYOUT_GROWTH * known_count:
                return layout
        self._layout = size, self._settled_count, Layout(self.groups.all)
        return self._layout[-1]

    def open_spans(self, stream: StreamStatus) -> list[OpenSpan]:
        """The spans of a stream's last heartbeat, and those that it left unfinished at its end."""
        if not stream.has_ended:
            return stream.open_spans
        return [*self.last_spans.unfinished(stream), *stream.open_spans]

    @property
    def usual_step_ns(self) -> float:
        """The median of the last 100 settled steps, or before the first the longest one seen."""
        recent_ns = self._trend.last_step_ns(100)
        return float(np.median(recent_ns)) if len(recent_ns) else self._longest_step_ns

    def _stands_still(self, stream: StreamStatus) -> bool:
        """Until then, the row of a step before its open one may be yet to come."""
        return stream.seen_ns - self.progress_ns.get(stream.rank, 0) > STILL_NS

    def _add_steps(self, steps: Steps) -> None:
        rows = steps.rows
        ranks = rows["rank"].astype(np.int64)
        ends_ns = rows["start_ns"] + rows["span_ns"]
        if "flags" in rows.arrays:
            self.seen_from_start.update(ranks[rows["flags"] & StepFlag.FIRST > 0].tolist())
            self.uses_device |= bool((rows["flags"] & StepFlag.ON_DEVICE).any())
        self._longest_step_ns = int(rows["span_ns"].max(initial=self._longest_step_ns))
        given = {"rank": ranks, "start": rows["start_ns"], "end": ends_ns, "step": rows["step"]}
        places = self.order.add(given, self.seen_from_start)
        _raise_to(self.progress_ns, ranks, ends_ns)

        used, index = distinct(steps.collectives["group"])
        ids = np.array([self.groups.id_of(steps.strings[each]) for each in used.tolist()], np.int32)
        placed = PlacedSteps.of(rows, steps.collectives, ids.take(index), places).where(places >= 0)
        if not len(placed.rows):
            return
        _raise_to(self.last_step, placed.rows["rank"], placed.places)
        newest = placed.where(placed.places > placed.places.max() - _ROWS_FOR_FINISHED_CALLS)
        self._note_calls(newest.calls, newest.by_call(newest.rows["rank"]))
        self.has_waits |= bool(rows["blocked_ns"].any())
        self.evidence.add_steps(placed.places, placed.rows)
        self._waiting.add(placed)

    def _note_calls(self, calls: SparseTable, ranks: Array) -> None:
        self.groups.note_finished(calls, ranks)
        self.has_communication |= len(calls) > 0
        self.has_waits |= bool((calls["traits"] & Trait.ASYNC == 0).any())

    def _add_last_spans(
        self, rows: pa.Table, trainers: Container[str], batch: Batch | None
    ) -> None:
        is_span = equals(rows["kind"], "span")
        is_unfinished = is_span & (numbers(rows["flags"]) & EventFlag.UNFINISHED > 0)
        if is_unfinished.any():
            self.last_spans.add_unfinished(rows.filter(is_unfinished))
        is_finished = is_span & ~is_unfinished
        is_of_trainer = map_texts(rows["stream"], trainers.__contains__)
        # A rank becomes a trainer only when it joins the others.
        is_kept = is_finished & (is_of_trainer | equals(rows["category"], START_UP))
        if is_kept.any():
            self.last_spans.add(rows.filter(is_kept))
        chosen = np.flatnonzero(is_finished & is_of_trainer)
        if len(chosen) and batch:
            self._note_progress(batch, chosen)
        elif len(chosen):
            self._note_progress(event_rows.to_batch(rows.take(chosen)), np.arange(len(chosen)))

    def _note_progress(self, batch: Batch, positions: Array) -> None:
        new = spans.read(batch, positions, self.groups.id_of)
        part = new["part"]
        # A thread that logs or polls goes on through a hang, and may set off the collector.
        is_on_main_thread = new["tid"] == batch.threads["pid"][batch.events["thread"][positions]]
        is_progress = (part != Part.GC) & ((part != Part.NONE) | is_on_main_thread)
        _raise_to(self.progress_ns, new["rank"][is_progress], new["end"][is_progress])
        calls = new.where(part >= Part.COLLECTIVE)
        self._note_calls(calls, calls["rank"])
        self.uses_device |= bool((new["traits"] & Trait.ON_DEVICE).any())

    def _settle(self, placed: PlacedSteps) -> None:
        rows = placed.rows
        grid = Grid(placed.places, rows["rank"])
        matched = MatchedCalls(rows, placed.calls, placed.places)
        ns_by_part = transfer.parts_ns(rows, matched, placed.places)
        self.pauses.take_lone_rollouts(grid, ns_by_part)
        if self._on_steps:
            self._on_steps(placed, ns_by_part)
            return
        self.partings.add(grid, rows)
        sampled = placed.where(grid.row < _STEPS_FOR_GROUP_USE)
        self.groups.note_use(sampled.calls, sampled.by_call(sampled.places))

        counts = {name: rows[name] for name in _COUNTS if name in rows.arrays}
        counts |= {name: rows[name] for name in _PASSES if (rows[name] > 1).any()}
        counts |= transfer.call_totals(matched)
        layers = {name: grid.lay_out(values) for name, values in (ns_by_part | counts).items()}
        block = StepTimes(
            steps=grid.steps,
            numbers=self.order.numbers(grid.steps),
            starts_ns=grid.of_first_rank(rows["start_ns"]),
            step_ns=self.pauses.step_ns_without(grid.ranks, layers),
            ranks=grid.ranks,
            layers=layers,
        )
        self.pauses.note_ranks(block)
        self.steps.add(block)
        self.traffic.add(matched)
        self.traffic.forget_before(self.steps.first_place)
        self.gradient_exchange.add(block, matched, self.groups)
        self.early_pace.add(block)
        self._trend.add(block.typical_rank())
        self._settled_count += len(block)
        self.wall_ns += float(block.wall_ns.sum())
        if self.first_place is None:
            self.first_place = int(block.steps[0])
            self.first_wall_ns = float(block.wall_ns[0])


def _raise_to(by_rank: dict[int, int], ranks: Array, values: Array) -> None:
    """Raises each rank's entry to the greatest of its values."""
    for rank, value in max_by_key(ranks, values).items():
        if value > by_rank.get(rank, value - 1):
            by_rank[rank] = value
