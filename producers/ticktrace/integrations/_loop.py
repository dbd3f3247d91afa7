"""Finds the steps of a training loop from its phases alone, in any framework.

A step begins with the wait for a batch, or with a forward pass, and lasts until the next one
begins after an update of the weights. Whether a batch is for training shows only later, so its
wait and any forward pass in doubt are *held*: they join the step once it trains, and are recorded
outside it if the next batch comes first.
"""

from __future__ import annotations

import os
import threading
import weakref
from _thread import get_ident
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ticktrace import _collector
from ticktrace._shared import layout
from ticktrace._stream import Stream, process
from ticktrace._writer import backend, span
from ticktrace.integrations._hooks import RAISED, End, if_cut_short

if TYPE_CHECKING:
    from ticktrace._native import Span

DATA, FORWARD, BACKWARD, OPTIMIZER, GRAPH = "data", "forward", "backward", "optimizer", "graph"
_EVALUATION, _OTHER_DATA = "evaluation", "other data"
_MOST_HELD, _MOST_REMEMBERED = 4096, 1024
_now = backend.now


class _Phase(NamedTuple):
    name: str
    args: dict[str, Any]
    start: int
    end: int


class _Step:
    def __init__(self, number: int, start: int) -> None:
        self.number = number
        self.start = start
        self.trains = False
        self.updates: set[int] = set()  # the ids of the optimizers that have run


class Loop:
    """The methods named for a phase begin it, and give what ends it."""

    def __init__(self) -> None:
        self.optimizers: dict[int, object] = {}  # weak references, by id
        self.on_device: Callable[[str], Callable[[], None] | None] | None = None
        self._reset(None)

    def _reset(self, stream: Stream | None) -> None:
        self.inside = False  # a phase, so that whatever it calls is a part of it
        self._stream, self._thread = stream, threading.main_thread().ident
        self._step: _Step | None = None  # set only while the step is wholly open
        self._step_span = backend.make_span("step", "step", b"")  # shows the step while it is open
        self._held: list[_Phase] = []
        self._held_is_spent = self._has_trained = self._infers = False
        self._last, self._last_end = "", 0
        self._source = self._last_optimizer = 0
        self._sources: dict[int, bool] = {}  # whether each loader's last batch was for training
        self._follows: dict[int, int] = {}  # which optimizer comes next on the same batch
        _collector.forget()

    @property
    def updated(self) -> bool:
        """The open step has done its work, and waits only for the next one to begin."""
        return bool(self._step and self._step.updates)

    def data(self, source: int) -> End | None:
        """`source` tells the loaders apart."""
        if not (stream := self._enter(claim=False)):
            return None
        if stream.own_steps:
            evaluating = self._last in (_EVALUATION, _OTHER_DATA) and not stream.open_steps
            return self._begin(_OTHER_DATA if evaluating else DATA, {})
        if self.updated:
            if self._follows.get(self._last_optimizer) != self._last_optimizer:
                self._follows.pop(self._last_optimizer, None)
            self._close(_now())
        if self._held_is_spent:
            self._release()
        self._source = source
        if not self._step and self._sources.get(source, not self._has_trained):
            self._open(stream, self._held)
        return self._begin(DATA, {}, hold=True)

    def forward(self, module: str, gradients: bool, training_mode: bool) -> End | None:
        if not (stream := self._enter(claim=not self._has_trained)):
            return None
        args, trains = {"module": module}, gradients and training_mode
        self._close_if_complete(_now())
        for capture in stream.current_captures():
            capture.before_forward()
        if stream.own_steps:
            return self._begin(FORWARD if trains or stream.open_steps else _EVALUATION, args)
        if trains or self.updated:
            self._train(stream)
            return self._begin(FORWARD, args)
        if not (gradients or self._held or (training_mode and self.optimizers)):
            if not self._step:
                self._pause_captures()
            return self._begin(_EVALUATION, args)
        if not self._step and not self._held:
            self._open(stream, [])
        self._held_is_spent = True
        return self._begin(FORWARD, args, hold=True)

    def loss(self, module: str) -> End | None:
        """A module without weights: a part of the forward pass if it follows one."""
        step = self._step
        if self._last != FORWARD or self._held or not (stream := self._enter(claim=False)):
            return None
        if not (stream.open_steps if stream.own_steps else step and step.trains):
            return None
        return self._begin(FORWARD, {"module": module})

    def backward(self) -> End | None:
        if not (stream := self._enter(claim=True)):
            return None
        if not stream.own_steps:
            # The forward pass of a compiled function is out of sight, but it lies just before.
            self._infers = self._last not in ("", FORWARD, GRAPH) and (
                self._last != BACKWARD or self._infers
            )
            self._close_if_complete(self._last_end if self._infers else _now())
            if self._infers:
                self._held.append(_Phase(FORWARD, {"inferred": True}, self._last_end, _now()))
            self._train(stream)
            if not self.optimizers:  # The script updates the weights by hand.
                self.note_update(None)
        return self._begin(BACKWARD, {})

    def optimizer(self, optimizer: object, since_last_phase: bool = False) -> End | None:
        if not (stream := self._enter(claim=True)):
            self.note_update(optimizer)  # It is wrapped in another, or runs during backward.
            return None
        key, previous = id(optimizer), self._last_optimizer
        if not stream.own_steps:
            if key not in self.optimizers:  # It is older than the hooks.
                self.add_optimizer(optimizer)
            if len(self._follows) > _MOST_REMEMBERED:
                self._follows.clear()
            if previous and self._follows.get(previous) != previous:
                self._follows[previous] = key
            if self._step and key in self._step.updates:
                self._close(_now())
            self._train(stream)
            self.note_update(optimizer)
            self._last_optimizer = key
        start = self._last_end if since_last_phase else 0
        return self._begin(OPTIMIZER, {"optimizer": type(optimizer).__name__}, start=start)

    def graph(self, name: str, updates: bool) -> End | None:
        """A compiled graph that trains, and whose phases are out of sight."""
        if not (stream := self._enter(claim=True)):
            return None
        self.expect_training()
        if updates and not stream.own_steps:
            self.note_updates()
        return self._begin(GRAPH, {"graph": name})

    def expect_training(self) -> None:
        """The framework says that a step is about to train."""
        if (stream := self._enter(claim=True)) and not stream.own_steps:
            self._close_if_complete(_now())
            self._train(stream)

    def add_optimizer(self, optimizer: object) -> None:
        key = id(optimizer)
        self.optimizers[key] = weakref.ref(optimizer, partial(self.optimizers.pop, key))

    def note_update(self, optimizer: object) -> None:
        if self._step and self._step.trains:
            self._step.updates.add(id(optimizer))

    def note_updates(self) -> None:
        """The framework says that the step has made all its updates."""
        if self._step and self._step.trains:
            self._step.updates.update(self.optimizers, [id(None)])

    def rest(self, failed: bool) -> None:
        """No further step follows. After a failure the open one stays, to show as unfinished."""
        step = self._step
        if step and step.updates and not (failed and self.inside):
            self._close(self._last_end)
        elif step and not (failed and step.trains):
            self._close(None)
        self._release()
        _collector.record(layout.NO_STEP, 0)

    def _enter(self, claim: bool) -> Stream | None:
        """Other threads are passed over, such as one that prefetches, unless they `claim`."""
        if self.inside or process.is_loader or not (stream := process.current()):
            return None
        if stream.loop is not self:
            self._reset(stream)
            stream.loop = self
        if claim:
            self._thread = get_ident()
        if self._thread != get_ident():
            return None
        if_cut_short(self._recover)
        return stream

    def _recover(self) -> None:
        """Leaves the phase, and a step that is half opened or half closed."""
        self.inside = False
        stream = self._stream
        if stream and not (self._step or stream.own_steps):
            self._step_span._cancel()
            number = stream.open_steps[-1] if stream.open_steps else layout.NO_STEP
            stream.close_step(number, happened=True)

    def _begin(self, name: str, args: dict[str, Any], hold: bool = False, start: int = 0) -> End:
        stream = self._stream
        assert stream
        scripts_own = name in stream.names and stream.ring.is_open(stream.names[name])
        timed = _span(name, args)
        end_on_device = None
        is_deferred = hold or bool(start)  # It is recorded later, or from before it was entered.
        if not scripts_own:
            start = start or _now()
            if_cut_short(timed.__exit__)
            timed.__enter__()
        if self.on_device and name != DATA and stream.open_steps and not hold:
            end_on_device = self.on_device(name)
        step, self.inside = stream.ring.header[layout.STEP], True
        if name == DATA:
            self._last_optimizer = 0

        def end(result: object) -> None:
            self.inside = False
            if end_on_device:
                end_on_device()
            if is_deferred:
                timed._cancel()
            else:
                timed.__exit__()
            self._last, self._last_end = name, _now()
            if hold and not scripts_own:
                self._held.append(_Phase(name, args, start, self._last_end))
            elif is_deferred and not scripts_own:
                timed._record(start, self._last_end, step)
            if hold and result is RAISED:  # The loader has run out.
                self._held_is_spent = True
                if self._step and not self._step.trains:
                    self._close(None)
            if len(self._held) >= _MOST_HELD:
                self._release()
            if not hold:
                _collector.record(step, self._step.start if self._step else 0)
            for capture in stream.captures:
                capture.after_phase()

        return end

    def _train(self, stream: Stream) -> None:
        held, self._held, self._held_is_spent = self._held, [], False
        step = self._step or self._open(stream, held)
        if not step.trains:
            step.trains = self._has_trained = True
            stream.ring.header[layout.ROLE] = layout.TRAINER
        for name, args, start, end in held:
            _span(name, args)._record(start, end, step.number)
        if held:
            self._remember_source(trains=True)

    def _open(self, stream: Stream, held: list[_Phase]) -> _Step:
        """A step begins with the phases that were held for it."""
        number = stream.next_step
        stream.open_step(number)
        step = _Step(number, held[0].start if held else _now())
        self._step_span.__enter__()
        self._step = step
        return step

    def _release(self) -> None:
        """What is held was not for training."""
        if self._step and not self._step.trains:
            self._close(None)
        held, self._held, self._held_is_spent = self._held, [], False
        for name, args, start, end in held:
            _span(_OTHER_DATA if name == DATA else _EVALUATION, args)._record(
                start, end, layout.NO_STEP
            )
        if any(phase.name == FORWARD for phase in held):
            if held[0].name == DATA:
                self._remember_source(trains=False)
            self._pause_captures()

    def _remember_source(self, trains: bool) -> None:
        if len(self._sources) > _MOST_REMEMBERED:
            self._sources.clear()
        self._sources[self._source] = trains

    def _pause_captures(self) -> None:
        for capture in self._stream.captures if self._stream and not self._step else ():
            capture.pause()

    def _close_if_complete(self, at: int) -> None:
        """With several optimizers, a step is over when the next to run has run in it already."""
        if self._step and (updates := self._step.updates):
            coming = self._follows.get(self._last_optimizer)
            if coming in updates if coming else updates.issuperset(self.optimizers):
                self._close(at)

    def _close(self, at: int | None) -> None:
        """Without a time, the step has not happened."""
        step, stream = self._step, self._stream
        assert step
        assert stream
        if at is not None:
            _collector.record(step.number, step.start)
        self._step = None
        if at is not None:
            self._step_span._record(step.start, at, step.number)
        self._step_span._cancel()
        stream.close_step(step.number, at is not None)


def _span(name: str, args: dict[str, Any]) -> Span:
    return span(name, "data" if name in (DATA, _OTHER_DATA) else "model", **args)


loop = Loop()
os.register_at_fork(after_in_child=lambda: loop._reset(None))
