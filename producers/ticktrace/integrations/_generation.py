"""Tells generation that feeds training from evaluation. Both are passes without gradients."""

from __future__ import annotations

from ticktrace.integrations._dataflow import Stack, current_stack, hands_on
from ticktrace.integrations._phases import EVALUATION, FORWARD, ROLLOUT

MIN_GENERATING_PASSES = 3  # Fewer in a row are a teacher's, a critic's or a reference model's.
_MAX_EARLY_STACKS = 64


class GradientFreePasses:
    """The forward passes without gradients that come between a job's updates.

    They feed training if they come before every step. So do those that the job samples from, and
    those whose results its code hands on to training, if it did that before its first update:
    a job that can train without them only looks at them.
    A model's single pass before each of its own steps is the validation of a full batch.
    """

    def __init__(self) -> None:
        self.has_sampled = False  # since the last step ended
        self.trained_weights = 0  # the id of a weight of the model that last had gradients
        self._count = 0  # since the last step ended
        self._count_in_last_step = 0
        self._sampled_last_time = False  # in the last step that had any such pass
        self._trains_on_samples = True  # until its first step has ended without any
        self._is_first_step = True
        self._early_stacks: set[Stack] | None = set()  # of the passes so far, until it trains
        self._training_stack: Stack | None = None  # set if one of those was handed on to it

    def next_phase(self, weights: int) -> str:
        """Count a pass of the model that has the weight with this id, and return its phase."""
        self._count += 1
        samples = self.has_sampled or self._sampled_last_time
        if samples and (self._trains_on_samples or self._count_in_last_step):
            return ROLLOUT
        if self._count_in_last_step >= MIN_GENERATING_PASSES:
            return ROLLOUT
        if self._count_in_last_step and weights != self.trained_weights:
            return FORWARD
        if self._training_stack and hands_on(current_stack(), self._training_stack):
            return ROLLOUT
        if self._early_stacks is not None and len(self._early_stacks) < _MAX_EARLY_STACKS:
            self._early_stacks.add(current_stack())
        return EVALUATION

    def note_first_training(self) -> None:
        """Note that the caller is the first to train."""
        early_stacks = self._early_stacks or ()
        self._early_stacks = None
        stack = current_stack()
        if any(hands_on(early_stack, stack) for early_stack in early_stacks):
            self._training_stack = stack

    def end_step(self) -> None:
        """Note that a step has ended."""
        if self._is_first_step:
            self._is_first_step = False
            self._trains_on_samples = self.has_sampled
        if self._count:
            self._sampled_last_time = self.has_sampled
        self._count_in_last_step = self._count
        self._count = 0
        self.has_sampled = False
