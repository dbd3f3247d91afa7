"""Data, forward, backward and optimizer. A compiled graph shows as one span."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

from ticktrace.integrations._hooks import End, Hook
from ticktrace.integrations._loop import loop


def hook_data(hook: Hook, iterators: Any) -> None:
    def begin(iterator: Any) -> End | None:
        return loop.data(id(getattr(iterator, "_Iterator__ori_dataset", None)))

    hook.patch(iterators.Iterator, "__next__", begin)


def hook_cells(hook: Hook, mindspore: Any) -> None:
    optimizers, executor = _optimizer_types(mindspore), _api(mindspore)._pynative_executor
    trainers: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
    functions: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def holds_optimizer(cell: Any) -> bool:
        if cell not in trainers:
            trainers[cell] = any(isinstance(c, optimizers) for _, c in cell.cells_and_names())
        return trainers[cell]

    def begin(cell: Any, /, *args: Any, **kwargs: Any) -> End | None:
        if isinstance(cell, optimizers):
            return loop.optimizer(cell)
        if loop.inside:
            return None
        name, gradients = type(cell).__name__, cell.requires_grad or executor.grad_flag()
        if holds_optimizer(cell):  # Such as TrainOneStepCell, which has all the phases in it.
            is_compiled = mindspore.context._get_mode() == mindspore.GRAPH_MODE
            return loop.graph(name, updates=True) if is_compiled else None
        if next(cell.get_parameters(), None) is None:
            return loop.loss(name)
        return loop.forward(name, gradients, gradients or cell.training)

    def updates(function: Any) -> bool:
        if function not in functions:
            functions[function] = False  # It may call itself.
            found = inspect.getclosurevars(function)
            used = (*found.nonlocals.values(), *found.globals.values())
            cells = [value for value in used if isinstance(value, mindspore.nn.Cell)]
            helpers = [
                f for f in used if inspect.isfunction(f) and f.__module__ == function.__module__
            ]
            functions[function] = any(map(holds_optimizer, cells)) or any(map(updates, helpers))
        return functions[function]

    def begin_compiled(compiled: Any, /, *args: Any, **kwargs: Any) -> End | None:
        if loop.inside:
            return None
        function, owner = getattr(compiled.fn, "__func__", compiled.fn), compiled.obj
        name = function.__qualname__
        if updates(function) or (isinstance(owner, mindspore.nn.Cell) and holds_optimizer(owner)):
            return loop.graph(name, updates=True)
        if name.endswith("after_grad"):  # What `grad` gives in graph mode.
            return loop.graph("grad", updates=False)
        return loop.forward(name, executor.grad_flag(), True)

    hook.patch(mindspore.nn.Cell, "__call__", begin)
    hook.patch(_api(mindspore)._JitExecutor, "__call__", begin_compiled)


def hook_backward(hook: Hook, mindspore: Any) -> None:
    hook.patch(type(_api(mindspore)._pynative_executor), "grad", lambda *args: loop.backward())


def hook_updates(hook: Hook, mindspore: Any) -> None:
    def note(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        loop.add_optimizer(optimizer)

    for kind in _optimizer_types(mindspore):
        hook.patch(kind, "__init__", note)
    # `Model.train` says where its steps are, whatever its network does inside.
    callbacks = mindspore.train.callback._callback.CallbackManager
    hook.patch(callbacks, "on_train_step_begin", lambda *args: loop.expect_training())
    hook.patch(callbacks, "on_train_step_end", lambda *args: loop.note_updates())


def _optimizer_types(mindspore: Any) -> tuple[type, ...]:
    return mindspore.nn.Optimizer, mindspore.experimental.optim.Optimizer


def _api(mindspore: Any) -> Any:
    return inspect.getmodule(mindspore.jit)
