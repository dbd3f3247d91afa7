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
from typing import TYPE_CHECKING, Any, Callable

from ticktrace import _collector
from ticktrace._shared import layout
from ticktrace._stream import ProcessStream, process
from ticktrace._writer import backend
from ticktrace.integrations._generation import MIN_GENERATING_PASSES, GradientFreePasses
from ticktrace.integrations._hooks import AfterCall, undo_if_interrupted
from ticktrace.integrations._phases import (
    BACKWARD,
    COMPILE,
    DATA,
    EVALUATION,
    FORWARD,
    GRAPH,
    INFERENCE,
    OPTIMIZER,
    OTHER_DATA,
    ROLLOUT,
    phase_span,
    renamed,
)

if TYPE_CHECKING:
    from ticktrace._native import Span

_MAX_HELD_PHASES = 4096
_MAX_REMEMBERED_IDS = 1024  # of loaders, and of optimizers

_now_tick = backend.now
_DATA_SPAN = phase_span(DATA)
_BACKWARD_SPAN = phase_span(BACKWARD)


class _InferredStep:
    """A step that the hooks have opened."""

    def __init__(self, number: int, start_tick: int) -> None:
        self.number = number
        self.start_tick = start_tick
        self.trains = False  # Until it does, it may turn out not to be a step.
        self.updated_by: set[int] = set()  # the ids of the optimizers that have run


class TrainingLoop:
    """Records the phases that the hooks report, and opens and closes steps around them.

    Each method that is named for a phase begins it, and returns what ends it, or None if the phase
    is not recorded. Where the script records its own steps, only the phases are added.
    """

    def __init__(self) -> None:
        self.optimizers: dict[int, object] = {}  # weak references, by id
        # Begins to time the named phase on a device, and returns what ends that.
        self.begin_on_device: Callable[[str], Callable[[], None] | None] | None = None
        # Records the loss that a backward pass was given.
        self.record_loss: Callable[[Any], None] | None = None
        # Is told of a forward pass in a process that does not train. True if that has a role.
        self.note_inference: Callable[[], bool] = lambda: False
        self.reset_in_new_process()

    def reset_in_new_process(self) -> None:
        """Forget the training of the process that this one was forked from."""
        self.is_trainer = False  # This process has made an optimizer, or has trained.
        self._reset(None)

    def _reset(self, stream: ProcessStream | None) -> None:
        self.phases = backend.Phases(self._note_loader_has_run_out)
        self._stream = stream
        self._training_thread = threading.main_thread().ident
        self._step: _InferredStep | None = None  # set only while the step is wholly open
        self._step_span = backend.make_span("step", "step", b"")  # shows the step while it is open
        self._has_trained = False
        self._is_evaluating = False  # The framework has said so.

        self._held = self.phases.held
        self._held_batch_is_spent = False  # If another batch comes, this one was not for training.
        self._held_passes = 0  # without gradients
        self._passes = GradientFreePasses()

        self._infers_forward = False

        self._loader_id = 0
        self._loader_trains: dict[int, bool] = {}  # by id: whether its last batch was for training
        self._last_optimizer_id = 0  # 0 until one has run on this batch
        self._next_optimizer: dict[int, int] = {}  # by id: which comes next on the same batch
        _collector.discard_pending()

    @property
    def has_updated(self) -> bool:
        """Whether the open step has done its work, and waits only for the next one to begin."""
        return bool(self._step and self._step.updated_by)

    @property
    def is_in_phase(self) -> bool:
        """Whether a phase is open. Whatever that calls is a part of it."""
        return self.phases.is_open

    @property
    def is_between_phases(self) -> bool:
        """Whether the caller is a trainer's training thread, outside its phases."""
        return self.is_trainer and not self.is_in_phase and self._training_thread == get_ident()

    def data(self, loader_id: int) -> AfterCall | None:
        """Begin the wait for a batch. `loader_id` tells the loaders apart."""
        stream = self._enter(claim_thread=False)
        if not stream:
            return None
        if self._is_evaluating:
            return self._begin_phase(stream, phase_span(OTHER_DATA))
        if stream.has_explicit_steps:
            is_evaluating = (
                self.phases.last_name in (EVALUATION, OTHER_DATA) and not stream.open_steps
            )
            return self._begin_phase(stream, phase_span(OTHER_DATA if is_evaluating else DATA))
        if self._step and self._step.updated_by:
            # No other optimizer has followed the last one on its batch.
            last_id = self._last_optimizer_id
            if self._next_optimizer.get(last_id) != last_id:
                self._next_optimizer.pop(last_id, None)
            self._close_step(_now_tick())
        if self._held_batch_is_spent:
            # Prompts are followed by another loader's batches, and an evaluation's by its own.
            has_prompts = loader_id != self._loader_id or self._loader_trains.get(loader_id)
            self._decide_held(stream, bool(has_prompts) and self._passes.has_sampled)
        self._loader_id = loader_id
        self._last_optimizer_id = 0
        # A loader that is new is taken to be for training only if nothing has trained yet.
        if not self._step and self._loader_trains.get(loader_id, not self._has_trained):
            self._open_step(stream)
        return self._begin_phase(stream, _DATA_SPAN, hold=True)

    def forward(
        self, module: str, has_gradients: bool, is_training_mode: bool, weights: int = 0
    ) -> AfterCall | None:
        """Begin the call of an outermost module that has weights. `weights` tells models apart."""
        stream = self._enter(claim_thread=not self._has_trained)
        if not stream:
            return None
        if self._step and self._step.updated_by:
            self._close_step_if_complete(_now_tick())
        for capture in stream.current_captures():
            capture.before_forward()
        trains = has_gradients and is_training_mode
        if has_gradients:
            self._passes.trained_weights = weights
        name = FORWARD
        hold = False
        if self._is_evaluating:
            name = EVALUATION
        elif stream.has_explicit_steps:
            name = FORWARD if trains or stream.open_steps else EVALUATION
        elif trains or self.has_updated:
            self._confirm_training(stream)
        elif not (has_gradients or self.is_trainer) and self.note_inference():
            name = INFERENCE
        elif has_gradients or self._held or (is_training_mode and self.optimizers):  # It may train.
            if not self._step and not self._held:
                self._open_step(stream)
            self._held_batch_is_spent = True
            self._held_passes += not has_gradients
            hold = True
        else:
            name = self._place_gradient_free_pass(stream, weights)
        return self._begin_phase(stream, phase_span(name, "module", module), hold)

    def _place_gradient_free_pass(self, stream: ProcessStream, weights: int) -> str:
        """Return the phase of a pass that has no batch, and open a step if it is for training."""
        name = self._passes.next_phase(weights) if self.is_trainer else EVALUATION
        if name != EVALUATION:
            self._confirm_training(stream)
        elif self._step and self._step.trains:
            name = FORWARD
        else:
            self._pause_captures()
        return name

    def note_sampling(self) -> None:
        """Note that the job samples from a model, as it does to generate."""
        if self.is_between_phases and not self._is_evaluating:
            self._close_step_if_complete(_now_tick())
            self._passes.has_sampled = True

    def evaluation(self) -> AfterCall | None:
        """Begin a whole evaluation, since the framework says that one is about to run."""
        if self._is_evaluating or not self._leave_finished_step():
            return None
        whole_span = phase_span(EVALUATION)

        def end_evaluation(result: object = None) -> None:
            self._is_evaluating = False
            whole_span.__exit__()

        undo_if_interrupted(end_evaluation)
        self._is_evaluating = True
        whole_span.__enter__()
        return end_evaluation

    def graph_capture(self) -> AfterCall | None:
        """Begin to capture a graph. The phases in it do not run until it is replayed."""
        stream = self._leave_finished_step()
        if not stream:
            return None
        return self._begin_phase(stream, phase_span(COMPILE, "trigger", "CUDA_GRAPH"))

    def _leave_finished_step(self) -> ProcessStream | None:
        """Close the open step unless it is at work, and return the stream as `_enter` does."""
        stream = self._enter(claim_thread=not self._has_trained)
        if not stream:
            return None
        self._close_step_if_complete(_now_tick())
        if self._step and not self._step.trains:  # It opens again with the batch that it holds.
            self._close_step(end_tick=None)
        self._pause_captures()
        return stream

    def loss(self, module: str) -> AfterCall | None:
        """Begin the call of a module without weights, if it continues a forward pass."""
        step = self._step
        if self.phases.last_name != FORWARD or self._held:
            return None
        stream = self._enter(claim_thread=False)
        if not stream:
            return None
        if stream.has_explicit_steps:
            is_in_step = bool(stream.open_steps)
        else:
            is_in_step = step is not None and step.trains
        if not is_in_step:
            return None
        return self._begin_phase(stream, phase_span(FORWARD, "module", module))

    def backward(self, loss: object = None) -> AfterCall | None:
        """Begin a backward pass, which proves that the step trains, and record its loss."""
        stream = self._enter(claim_thread=True)
        if not stream or self._is_evaluating:
            return None
        if not stream.has_explicit_steps:
            # The forward pass of a compiled function is out of sight, but it lies just before.
            # A backward pass that follows another is taken to be of the same kind.
            if self.phases.last_name != BACKWARD:
                self._infers_forward = self.phases.last_name not in (None, FORWARD, GRAPH)
            if self._infers_forward:
                self._close_step_if_complete(self.phases.last_end_tick)
                forward = phase_span(FORWARD, "inferred", True)
                self._held.append((forward, self.phases.last_end_tick, _now_tick()))
            elif self._step and self._step.updated_by:
                self._close_step_if_complete(_now_tick())
            self._confirm_training(stream)
            if not self.optimizers:  # The script updates the weights by hand.
                self.note_update(None)
        self.is_trainer = True
        if loss is not None and self.record_loss:
            self.record_loss(loss)
        return self._begin_phase(stream, _BACKWARD_SPAN)

    def optimizer(self, optimizer: object, since_last_phase: bool = False) -> AfterCall | None:
        """Begin an optimizer's update: now, or from the end of the last phase."""
        stream = self._enter(claim_thread=True)
        if not stream:
            self.note_update(optimizer)  # It is wrapped in another, or runs during backward.
            return None
        if not stream.has_explicit_steps:
            optimizer_id = id(optimizer)
            previous_id = self._last_optimizer_id
            if optimizer_id not in self.optimizers:  # It is older than the hooks.
                self.add_optimizer(optimizer)
            if len(self._next_optimizer) > _MAX_REMEMBERED_IDS:
                self._next_optimizer.clear()
            # That an optimizer follows itself, once seen, is not forgotten.
            if previous_id and self._next_optimizer.get(previous_id) != previous_id:
                self._next_optimizer[previous_id] = optimizer_id
            if self._step and optimizer_id in self._step.updated_by:
                self._close_step(_now_tick())
            self._confirm_training(stream)
            self.note_update(optimizer)
            self._last_optimizer_id = optimizer_id
        phase = phase_span(OPTIMIZER, "optimizer", type(optimizer).__name__)
        if not since_last_phase:
            return self._begin_phase(stream, phase)
        start_tick = self.phases.last_end_tick or _now_tick()
        end_phase = self._begin_phase(stream, phase, hold=True)

        def record_from_start(result: object) -> None:
            end_phase(None)
            if self._held and self._held[-1][0] is phase:
                _, _, end_tick = self._held.pop()
                phase._record(start_tick, end_tick, stream.ring.header[layout.STEP])

        return record_from_start

    def graph(self, name: str, updates: bool) -> AfterCall | None:
        """Begin a compiled graph that trains, and whose phases are out of sight."""
        stream = self._enter(claim_thread=True)
        if not stream:
            return None
        self.expect_training()
        if updates and not stream.has_explicit_steps:
            self.note_all_updates()
        return self._begin_phase(stream, phase_span(GRAPH, "graph", name))

    def expect_training(self) -> None:
        """Open a training step, since the framework says that one is about to run."""
        stream = self._enter(claim_thread=True)
        if stream and not stream.has_explicit_steps:
            self._close_step_if_complete(_now_tick())
            self._confirm_training(stream)

    def number_next_step(self, number: int) -> None:
        """Give the next step that trains this number, which is the framework's own."""
        step = self._step
        if step and step.updated_by and self._stream and self._stream.next_step == number:
            return  # That is the usual case, at the end of each step.
        stream = self._enter(claim_thread=False)
        if not stream or stream.has_explicit_steps:
            return
        step = self._step
        if step and not step.updated_by:
            if step.trains or step.number == number:
                return
            self._close_step(end_tick=None)  # It opens again with the batch that it holds.
        stream.next_step = number

    def add_optimizer(self, optimizer: object) -> None:
        """Expect this optimizer in each step, for as long as it lives."""
        self.is_trainer = True
        key = id(optimizer)
        self.optimizers[key] = weakref.ref(optimizer, partial(self.optimizers.pop, key))

    def note_update(self, optimizer: object) -> None:
        """Note that an optimizer has run in the open step. None stands for an update by hand."""
        if self._step and self._step.trains:
            self._step.updated_by.add(id(optimizer))

    def note_all_updates(self) -> None:
        """Note that the open step has made all its updates, since the framework says so."""
        if self._step and self._step.trains:
            self._step.updated_by.update(self.optimizers, [id(None)])

    def finish(self, failed: bool) -> None:
        """End the open step, since no other follows.

        After a failure, a step that was at work stays open, to show as unfinished.
        """
        step = self._step
        if step and step.updated_by and not (failed and self.is_in_phase):
            self._close_step(self.phases.last_end_tick)
        elif step and not (failed and step.trains):
            self._close_step(end_tick=None)
        self._release_held()
        _collector.record_pending(layout.NO_STEP)

    def _enter(self, claim_thread: bool) -> ProcessStream | None:
        """Return the stream if a phase may begin here and now.

        Only one thread's phases are recorded, and not those of one that prefetches, for example.
        `claim_thread` makes the calling thread that one.
        """
        if self.phases.is_open or process.is_loader:
            return None
        stream = process.stream or process.current()
        if not stream:
            return None
        if stream.loop is not self:
            self._reset(stream)
            stream.loop = self
        if claim_thread:
            self._training_thread = get_ident()
        if self._training_thread != get_ident():
            return None
        undo_if_interrupted(self._recover)
        return stream

    def _recover(self) -> None:
        """Leave a step that is half opened or half closed."""
        stream = self._stream
        if stream and not (self._step or stream.has_explicit_steps):
            self._step_span._cancel()
            number = stream.open_steps[-1] if stream.open_steps else layout.NO_STEP
            stream.close_step(number, happened=True)

    def _begin_phase(self, stream: ProcessStream, phase: Span, hold: bool = False) -> AfterCall:
        """Open a phase, and return what ends it.

        With `hold`, the phase is kept back until it is known whether it was for training.
        """
        if hold and len(self._held) >= _MAX_HELD_PHASES:
            self._decide_held(stream, feeds_training=self._passes.has_sampled)
        elif _collector.pending and not hold:
            step_start_tick = self._step.start_tick if self._step else 0
            _collector.record_pending(stream.ring.header[layout.STEP], step_start_tick)
        end_span = self.phases.begin(phase, hold)
        if not (self.begin_on_device or stream.captures):
            return end_span

        name, _, _ = phase._parts()
        end_on_device = None
        if self.begin_on_device and (name == DATA or (stream.open_steps and not hold)):
            end_on_device = self.begin_on_device(name)

        def end_phase(result: object) -> None:
            end_span(result)
            if end_on_device:
                end_on_device()
            for capture in stream.captures:
                capture.after_phase()

        return end_phase

    def _note_loader_has_run_out(self) -> None:
        self._held_batch_is_spent = True
        if self._step and not self._step.trains:
            self._close_step(end_tick=None)

    def _decide_held(self, stream: ProcessStream, feeds_training: bool) -> None:
        if feeds_training:
            self._confirm_training(stream)
        else:
            self._release_held()

    def _confirm_training(self, stream: ProcessStream) -> None:
        """Make sure that a step is open and trains, and record the held phases in it."""
        step = self._step or self._open_step(stream)
        if not step.trains:
            step.trains = True
            self._has_trained = True
            self.is_trainer = True
            stream.ring.header[layout.ROLE] = layout.TRAINER
        if not self._held:
            return
        has_generated = self._held_passes >= MIN_GENERATING_PASSES or self._passes.has_sampled
        for phase, start_tick, end_tick in self._take_held():
            own_phase = renamed(phase, {FORWARD: ROLLOUT}) if has_generated else phase
            own_phase._record(start_tick, end_tick, step.number)
        if not self._loader_trains.get(self._loader_id):
            self._remember_loader(trains=True)

    def _release_held(self) -> None:
        """Record the held phases outside any step, since they were not for training."""
        if self._step and not self._step.trains:
            self._close_step(end_tick=None)
        self._passes.has_sampled = False
        held = self._take_held()
        for phase, start_tick, end_tick in held:
            other_phase = renamed(phase, {DATA: OTHER_DATA, FORWARD: EVALUATION})
            other_phase._record(start_tick, end_tick, layout.NO_STEP)
        if any(phase is not _DATA_SPAN for phase, _, _ in held):
            first_phase, _, _ = held[0]
            if first_phase is _DATA_SPAN:
                self._remember_loader(trains=False)
            self._pause_captures()

    def _take_held(self) -> list[tuple[Span, int, int]]:
        held = self._held[:]
        self._held.clear()
        self._held_batch_is_spent = False
        self._held_passes = 0
        return held

    def _remember_loader(self, trains: bool) -> None:
        if len(self._loader_trains) > _MAX_REMEMBERED_IDS:
            self._loader_trains.clear()
        self._loader_trains[self._loader_id] = trains

    def _pause_captures(self) -> None:
        """Tell the captures that the job is evaluating, unless that is inside a step."""
        if self._stream and not self._step:
            for capture in self._stream.captures:
                capture.pause()

    def _open_step(self, stream: ProcessStream) -> _InferredStep:
        """Open the next step, which begins with the phases that were held for it."""
        number = stream.next_step
        stream.open_step(number)
        start_tick = _now_tick()
        if self._held:
            _, start_tick, _ = self._held[0]
        step = _InferredStep(number, start_tick)
        self._step_span.__enter__()
        self._step = step
        return step

    def _close_step_if_complete(self, end_tick: int) -> None:
        """Close the open step if all its optimizers have run.

        With several optimizers, that is so when the next one to run has run in it already.
        """
        step = self._step
        if not (step and step.updated_by):
            return
        next_id = self._next_optimizer.get(self._last_optimizer_id)
        if next_id:
            is_complete = next_id in step.updated_by
        else:
            is_complete = step.updated_by.issuperset(self.optimizers)
        if is_complete:
            self._close_step(end_tick)

    def _close_step(self, end_tick: int | None) -> None:
        """Record the open step, or discard it as not having happened if `end_tick` is None."""
        step = self._step
        stream = self._stream
        assert step
        assert stream
        if end_tick is not None:
            if _collector.pending:
                _collector.record_pending(step.number, step.start_tick)
            self._passes.end_step()
        self._step = None  # From here on, `_recover` completes what an exception cuts short.
        if end_tick is not None:
            self._step_span._record(step.start_tick, end_tick, step.number)
        self._step_span._cancel()
        stream.close_step(step.number, happened=end_tick is not None)


loop = TrainingLoop()
os.register_at_fork(after_in_child=loop.reset_in_new_process)
