"""CUDA graphs. No other hook runs in a replay, so the capture has to tell what one does."""

from __future__ import annotations

import weakref
from typing import Any

from ticktrace._writer import span
from ticktrace.integrations._hooks import RAISED, AfterCall, Hook, undo_if_interrupted
from ticktrace.integrations._loop import loop

_NAME = "CUDAGraph"


class GraphContent:
    """What the hooks have seen while a graph was captured."""

    def __init__(self) -> None:
        self.trains = False  # It has a backward pass, or an update.
        self.updates = False
        self.loss: Any = None  # the tensor that each replay writes its loss to
        self.end_phase: AfterCall | None = None  # ends the span of its capture


capturing: list[GraphContent] = []  # the graph that is being captured, if any is


def hook_graphs(hook: Hook, torch_cuda: Any) -> None:
    """Time each capture as a compilation, and each replay as a phase."""
    contents: weakref.WeakKeyDictionary[Any, GraphContent] = weakref.WeakKeyDictionary()

    def begin_capture(graph: Any, /, *args: Any, **kwargs: Any) -> AfterCall:
        undo_if_interrupted(_end_capture)
        contents[graph] = GraphContent()
        capturing[:] = [contents[graph]]
        capturing[0].end_phase = loop.graph_capture()
        return lambda result: _end_capture() if result is RAISED else None

    def begin_replay(graph: Any) -> AfterCall | None:
        if loop.is_in_phase:  # as in a model that is compiled to graphs
            replay_span = span("replay", "model")
            undo_if_interrupted(replay_span.__exit__)
            replay_span.__enter__()
            return replay_span.__exit__
        content = contents.get(graph)
        if content is None or not content.trains:
            # It is held, in case a backward pass follows. A compiled function may be many graphs,
            # so in a trainer their number does not make them a rollout.
            return loop.forward(_NAME, has_gradients=loop.is_trainer, is_training_mode=True)
        return _begin_training_replay(content)

    hook.patch(torch_cuda.CUDAGraph, "capture_begin", begin_capture)
    hook.patch(torch_cuda.CUDAGraph, "capture_end", lambda graph: _end_capture)
    hook.patch(torch_cuda.CUDAGraph, "replay", begin_replay)


def _end_capture(result: object = None) -> None:
    while capturing:
        end_phase = capturing.pop().end_phase
        if end_phase:
            end_phase(result)


def _begin_training_replay(content: GraphContent) -> AfterCall | None:
    # Without an optimizer, the script updates the weights by hand.
    end_phase = loop.graph(_NAME, updates=content.updates or not loop.steps.optimizers)
    if end_phase is None:
        return None

    def end_replay(result: object) -> None:
        end_phase(result)
        if content.loss is not None and result is not RAISED and loop.record_loss:
            loop.record_loss(content.loss)

    return end_replay
