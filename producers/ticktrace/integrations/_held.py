"""Phases that are kept back until it shows whether they were for training."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ticktrace._resources import StepCounts
from ticktrace._shared import layout
from ticktrace.integrations._generation import MIN_GENERATING_PASSES, GradientFreePasses
from ticktrace.integrations._phases import (
    DATA,
    EVALUATION,
    FORWARD,
    OTHER_DATA,
    ROLLOUT,
    phase_span,
    renamed,
)

if TYPE_CHECKING:
    from ticktrace._native import Span

_MAX_REMEMBERED_LOADERS = 1024

DATA_SPAN = phase_span(DATA)


class HeldPhases:
    """The wait for a batch and the passes on it, and what became of each loader's last batch."""

    def __init__(self, phases: list[tuple[Span, int, int]], passes: GradientFreePasses) -> None:
        self.phases = phases  # each with its start and end tick
        self.is_spent = False  # If another batch comes, this one was not for training.
        self.gradient_free_count = 0
        self._counts: StepCounts | None = None  # Most have none.
        self.loader_id = 0
        self.loader_trains: dict[int, bool] = {}  # by id: whether its last batch was for training
        self._passes = passes

    @property
    def start_tick(self) -> int:
        """When the first of them began, or 0 if there is none."""
        if not self.phases:
            return 0
        _, start_tick, _ = self.phases[0]
        return start_tick

    def counts(self) -> StepCounts:
        """Return their counts, which go to a step with them, or to none."""
        self._counts = self._counts or StepCounts()
        return self._counts

    def are_prompts(self, next_loader_id: int) -> bool:
        """Prompts are followed by another loader's batches, and an evaluation's by its own."""
        if next_loader_id != self.loader_id:
            return self._has_generated()
        return self._passes.has_sampled and self.loader_trains.get(next_loader_id, False)

    def record_in_step(self, number: int, counts: StepCounts) -> None:
        """Record them in the step that has trained on them, which has these counts."""
        if self._counts:
            counts.add(self._counts)
        has_generated = self._has_generated()
        for phase, start_tick, end_tick in self._take():
            own_phase = renamed(phase, {FORWARD: ROLLOUT}) if has_generated else phase
            own_phase._record(start_tick, end_tick, number)
        if not self.loader_trains.get(self.loader_id):
            self._remember_loader(trains=True)

    def record_outside_steps(self) -> bool:
        """Record them as not for training, and return whether they were an evaluation."""
        self._passes.has_sampled = False
        held = self._take()
        for phase, start_tick, end_tick in held:
            other_phase = renamed(phase, {DATA: OTHER_DATA, FORWARD: EVALUATION})
            other_phase._record(start_tick, end_tick, layout.NO_STEP)
        if all(phase is DATA_SPAN for phase, _, _ in held):
            return False
        first_phase, _, _ = held[0]
        if first_phase is DATA_SPAN:
            self._remember_loader(trains=False)
        return True

    def _has_generated(self) -> bool:
        """Whether the passes are a rollout, should the job train on them."""
        return self.gradient_free_count >= MIN_GENERATING_PASSES or self._passes.has_sampled

    def _take(self) -> list[tuple[Span, int, int]]:
        held = self.phases[:]
        self.phases.clear()
        self.is_spent = False
        self.gradient_free_count = 0
        self._counts = None
        return held

    def _remember_loader(self, trains: bool) -> None:
        if len(self.loader_trains) > _MAX_REMEMBERED_LOADERS:
            self.loader_trains.clear()
        self.loader_trains[self.loader_id] = trains
