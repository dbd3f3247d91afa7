"""The phases of a training loop, and their spans."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ticktrace._writer import span

if TYPE_CHECKING:
    from ticktrace._native import Span

# The phases, by the names of their spans.
DATA = "data"
FORWARD = "forward"
BACKWARD = "backward"
OPTIMIZER = "optimizer"
GRAPH = "graph"
ROLLOUT = "rollout"  # a forward pass that generates what a step trains on
EVALUATION = "evaluation"  # a forward pass that is not for training
OTHER_DATA = "other data"  # the wait for a batch that is not for training
INFERENCE = "inference"  # a forward pass in a process that works for a trainer
COMPILE = "compile"

_CATEGORIES = {DATA: "data", OTHER_DATA: "data", COMPILE: "compile"}


class HeldPhase(NamedTuple):
    """A phase that has ended, but is not recorded until it shows whether it was for training."""

    name: str
    args: dict[str, object]
    start_tick: int
    end_tick: int


def phase_span(name: str, args: dict[str, object]) -> Span:
    """Return the span of a phase, which is not entered yet."""
    return span(name, _CATEGORIES.get(name, "model"), **args)
