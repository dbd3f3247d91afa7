"""The phases of a training loop, and their spans."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

from ticktrace._shared.text import encode_args
from ticktrace._writer import backend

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


@lru_cache(maxsize=256)
def phase_span(name: str, argument: str = "", value: object = None) -> Span:
    """Return the span of a phase, with one argument or none. Phases of one kind share it."""
    category = {DATA: "data", OTHER_DATA: "data", COMPILE: "compile"}.get(name, "model")
    return backend.make_span(name, category, encode_args({argument: value} if argument else {}))


def renamed(phase: Span, new_names: dict[str, str]) -> Span:
    """Return the span of a phase that has turned out to be of another kind."""
    name, category, args = phase._parts()
    return backend.make_span(new_names.get(name, name), category, args)
