"""What the rules know of one attempt. The store and the live log both feed it, in pieces."""

import math
from collections import defaultdict, deque
from collections.abc import Container, Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ticktrace_analysis.model import spans
from ticktrace_analysis.model.accounting import Cells, account
from ticktrace_analysis.model.arrays import greatest_by, mapped, numbers
from ticktrace_analysis.model.evidence import minddata
from ticktrace_analysis.model.evidence.input_queues import Supply
from ticktrace_analysis.model.evidence.probes import Probes
from ticktrace_analysis.model.groups import CommunicationGroups
from ticktrace_analysis.model.spans import Part, Trait
from ticktrace_analysis.model.step_order import NEVER, StepOrder
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_schemas.rows import MINDDATA, NO_STEP, Array, Flag, join
from ticktrace_schemas.status import OpenSpan, Status

COLUMNS = [*spans.COLUMNS, "stream", "index", "host", "pid", "kind", "value"]
MOST_CELLS, FEWEST_STEPS = 1_000_000, 64
_DEVICE_LAG_STEPS = 2
_OPEN_STEP = np.dtype([(name, "i8") for name in ("rank", "start", "end", "step")])
_TREND_STEPS, _MOST_WAITING, _MOST_STEPLESS = 20_000, 5_000_000, 200_000


def steps_that_fit(ranks: int, most_steps: int) -> int:
    return min(max(MOST_CELLS // max(ranks, 1), FEWEST_STEPS), most_steps)


class History:
    """It keeps each rank's last `most_steps`, or as many as fit, and the job's median for longer.

    Times are on each rank's own clock, and steps are known by their places in `order`.
    """

    def __init__(
        self, most_steps: int, *, has_gaps: bool = False, keeps_backlog: bool = False
    ) -> None:
        """With `keeps_backlog`, steps that are settled together all stay until the next are."""
        self.order = StepOrder(has_gaps)
        self.groups, self.probes, self.supply = (
            CommunicationGroups(),
            Probes(),
            Supply(max(most_steps, 600)),
        )
        self.loaders: dict[int, minddata.MindDataPipeline] = {}  # by rank
        self.last_step: dict[int, int] = {}  # by rank: that it has finished
        self.progress_ns: dict[int, int] = {}  # by rank: when its last span ended
        self.first_heard_ns: dict[int, int] = {}  # by rank, where its past is not known
        self.unfinished: dict[int, list[OpenSpan]] = defaultdict(list)  # by rank
        self.seen_from_start: set[int] = set()  # ranks
        self.uses_device = self.has_communication = False
        self.settled_below: float = 0
        self._most_steps, self._longest_step_ns = most_steps, 0
        self._keeps_backlog = keeps_backlog
        # Those that may be of a step that begins a pass wait for that step's own span.
        self._undecided_spans = np.zeros(0, spans.SPAN)
        self._undecided_probes: list[pa.Table] = []
        self._waiting = [np.zeros(0, spans.SPAN)]
        self._last: dict[int, tuple[int, int]] = {}
        self._blocks: deque[StepTimes] = deque()
        self.trend = StepTimes.join([])

    def add(self, rows: pa.Table, trainers: Container[str]) -> None:
        """Each event comes once. Only the spans of the streams in `trainers` count."""
        if not len(rows):
            return
        kind = mapped(rows["kind"], lambda text: _KINDS.get(text, 0), int)
        is_trainers = mapped(rows["stream"], trainers.__contains__)
        firsts = numbers(rows["rank"])[is_trainers & (numbers(rows["index"]) == 0)]
        self.seen_from_start.update(firsts.tolist())
        is_span = (kind == _KINDS["span"]) & is_trainers
        is_unfinished = numbers(rows["flags"]) & Flag.UNFINISHED > 0
        if (finished := is_span & ~is_unfinished).any():
            self._add_spans(rows.filter(finished))
        if (unfinished := is_span & is_unfinished).any():
            self._add_unfinished(rows.filter(unfinished))
        if (counters := kind == _KINDS["counter"]).any():
            self.supply.add(self._with_places(rows.filter(counters)))
        if (of_loaders := mapped(rows["category"], MINDDATA.__eq__)).any():
            minddata.add(self.loaders, rows.filter(of_loaders))
        if (probes := kind == _KINDS["probe"]).any():
            self._undecided_probes.append(rows.filter(probes))
        self._place_probes(is_final=False)

    def catch_up(self, trainers: Iterable[Status]) -> None:
        """Takes the steps that are open in these heartbeats, once all before them is added."""
        open_steps = []
        for stream in trainers:
            # Only a number that is no higher than the last can begin a pass.
            if stream.ended or stream.step <= self.last_step.get(stream.rank, NO_STEP):
                open_steps += [
                    (stream.rank, span.start_ns, NEVER, span.step)
                    for span in self.open_spans(stream)
                    if span.step >= 0 and spans.classify(span.category, span.name)[0] == Part.STEP
                ]
        self.order.add(np.array(open_steps, _OPEN_STEP), self.seen_from_start)
        self._place_spans(self._undecided_spans, is_final=True)
        self._place_probes(is_final=True)

    def open_spans(self, stream: Status) -> list[OpenSpan]:
        """Those of its last heartbeat, or those that it left unfinished when it ended."""
        return self.unfinished.get(stream.rank, []) if stream.ended else stream.open_spans

    def finished_below(self, last_steps: Iterable[int]) -> int:
        """A place below which ranks with these last steps have finished, also on their devices."""
        lag = _DEVICE_LAG_STEPS if self.uses_device else 0
        return min(last_steps, default=-1) + 1 - lag

    def settle(self, below: float) -> None:
        """Accounts for the steps below this one. What comes for them later is left out."""
        if below == math.inf:
            self.catch_up(())
        elif len(self._undecided_spans):
            below = min(below, int(self._undecided_spans["step"].min()))
        self.probes.review(below)
        waiting = join(self._waiting)
        step = waiting["step"]
        due = waiting.compress((step >= self.settled_below) & (step < below))
        stepless = waiting.compress(step < 0)
        if len(steps := due.compress(due["part"] == Part.STEP)):
            cells = Cells(steps, self._last)
            adopted, stepless = cells.adopt(stepless)
            due = join([due, adopted])
            talks = due.compress(due["part"] >= Part.COLLECTIVE)
            self.groups.note_use(talks, talks["part"] == Part.MESSAGE)
            block = account(cells, due)
            self._keep(replace(block, numbers=self.order.numbers(block.steps)))
        self.settled_below = max(below, self.settled_below)
        later = waiting.compress(step >= self.settled_below)
        self._waiting = [stepless[-_MOST_STEPLESS:], later[-_MOST_WAITING:]]

    def times(self) -> StepTimes:
        if len(self._blocks) != 1:
            self._blocks = deque([StepTimes.join(self._blocks)])
        return self._blocks[0]

    @property
    def usual_step_ns(self) -> float:
        recent = self.trend.during(slice(-100, None))
        return float(np.median(recent.step_ns)) if len(recent) else self._longest_step_ns

    def _add_spans(self, rows: pa.Table) -> None:
        found = spans.read(rows, self.groups)
        part = found["part"]
        # A thread that logs or polls goes on through a hang, and may set off the collector.
        moves = (part != Part.GC) & ((part != Part.NONE) | (found["tid"] == numbers(rows["pid"])))
        steps = found.compress((part == Part.STEP) & (found["step"] >= 0))
        _raise_to(self.progress_ns, found["rank"][moves], found["end"][moves])
        longest = (steps["end"] - steps["start"]).max(initial=self._longest_step_ns)
        self._longest_step_ns = int(longest)
        self.groups.note_finished(found.compress(part >= Part.COLLECTIVE))
        self.uses_device |= bool((found["traits"] & Trait.ON_DEVICE).any())
        self.has_communication |= bool((part >= Part.COLLECTIVE).any())
        self.order.add(steps, self.seen_from_start)
        found = found.compress((part != Part.NONE) & ((part != Part.STEP) | (found["step"] >= 0)))
        if len(self._undecided_spans):
            found = join([self._undecided_spans, found])
        self._place_spans(found, is_final=False)

    def _place_spans(self, found: Array, is_final: bool) -> None:
        """Replaces the spans' step numbers by places, and lets them wait to be settled."""
        is_undecided = np.zeros(len(found), bool)
        if not is_final:
            is_undecided = self.order.is_undecided(found["rank"], found["step"], found["start"])
            is_undecided &= found["part"] != Part.STEP
        self._undecided_spans = found.compress(is_undecided)
        if is_undecided.any():
            found = found.compress(~is_undecided)
        found["step"] = self.order.places(found["rank"], found["step"], found["start"])
        is_step = found["part"] == Part.STEP
        if (is_lost := is_step & (found["step"] < 0)).any():
            found, is_step = found.compress(~is_lost), is_step[~is_lost]
        _raise_to(self.last_step, found["rank"][is_step], found["step"][is_step])
        self._waiting.append(found)

    def _place_probes(self, is_final: bool) -> None:
        tables, self._undecided_probes = self._undecided_probes, []
        for rows in tables:
            if not is_final and (is_undecided := self.order.is_undecided(*_when(rows))).any():
                self._undecided_probes.append(rows.filter(is_undecided))
                rows = rows.filter(~is_undecided)
            self.probes.add(self._with_places(rows))

    def _with_places(self, rows: pa.Table) -> pa.Table:
        if not self.order.begins_again:
            return rows
        places = pa.array(self.order.places(*_when(rows)))
        return rows.set_column(rows.column_names.index("step"), "step", places)

    def _add_unfinished(self, rows: pa.Table) -> None:
        for row in rows.to_pylist():
            about = {
                key: row[key] for key in ("name", "category", "args", "start_ns", "tid", "flags")
            }
            step = -1 if row["step"] is None else row["step"]
            self.unfinished[row["rank"]].append(OpenSpan(**about, step=step, thread=""))

    def _keep(self, block: StepTimes) -> None:
        trend = StepTimes.join([self.trend, block.typical()])
        self.trend = trend.during(slice(-max(_TREND_STEPS, self._most_steps), None))
        self._blocks.append(block)
        most = steps_that_fit(len(self.last_step), self._most_steps)
        most = max(most, len(block)) if self._keeps_backlog else most
        extra = sum(map(len, self._blocks)) - most
        while extra > 0:
            oldest = self._blocks.popleft()
            if len(oldest) > extra:
                self._blocks.appendleft(oldest.during(slice(extra, None)))
            extra -= len(oldest)
        first = next(int(block.steps[0]) for block in self._blocks if len(block))
        self.supply.keep(first, 2 * MOST_CELLS)


_KINDS = {"span": 1, "counter": 2, "probe": 3}


def _when(rows: pa.Table) -> tuple[Array, Array, Array]:
    return numbers(rows["rank"]), numbers(rows["step"]), numbers(rows["start_ns"])


def _raise_to(known: dict[int, int], ranks: Array, values: Array) -> None:
    known |= {r: max(v, known.get(r, v)) for r, v in greatest_by(ranks, values).items()}
