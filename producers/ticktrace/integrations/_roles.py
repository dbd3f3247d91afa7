"""Processes that work for a trainer: they generate, score or serve data, and do not train.

Such a process has a *role*, which it shares with its own kind, and its work comes in *tasks*.
Under `multiprocessing` a task lasts from one use of a queue or a pipe to the next. Under Ray it
is a call of an actor's method. A trainer's wait for either is a span too.
"""

from __future__ import annotations

import inspect
import os
import re
import sys
import threading
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

from ticktrace._shared import layout
from ticktrace._stream import process
from ticktrace._writer import span
from ticktrace.integrations._hooks import RAISED, AfterCall, Hook, undo_if_interrupted
from ticktrace.integrations._loop import loop

if TYPE_CHECKING:
    from ticktrace._native import Span

_INDEXED_NAME = re.compile(r"(.*?)[-_ :#]*([0-9]{1,9})")
_DEFAULT_NAME = re.compile(r"(Fork|Spawn|ForkServer)?Process")
# Such methods return before their work is done.
_DEFERRED_KINDS = (
    inspect.iscoroutinefunction,
    inspect.isgeneratorfunction,
    inspect.isasyncgenfunction,
)


class _Tasks:
    """This process's role, and the task that it is at."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all, as a forked child does."""
        self.role: dict[str, object] = {}  # as a task's arguments; empty until it has one
        self._has_model = False
        self._span: Span | None = None
        self._ran_model_in_task = False
        self.is_in_actor = False
        self.actor_threads: set[int] = set()  # those that are in one of its methods

    def note_inference(self) -> bool:
        """Note a forward pass without gradients, and return whether it is work for a trainer."""
        if not self.is_in_actor:
            self.take_role_of_child()
        self._has_model = True
        self._ran_model_in_task = True
        return bool(self.role)

    def take_role_of_child(self) -> None:
        """Take the role that `multiprocessing` suggests, if that has started this process."""
        multiprocessing = sys.modules.get("multiprocessing")
        if self.role or not multiprocessing or multiprocessing.parent_process() is None:
            return
        # What a process does after its last result, or the request to stop, is no task.
        multiprocessing.util.Finalize(None, self.end, args=(False,), exitpriority=0)
        this = multiprocessing.current_process()
        indexed = _INDEXED_NAME.fullmatch(this.name)
        name = indexed[1] if indexed else this.name
        if not name or _DEFAULT_NAME.match(name):
            # The number in such a name counts all children, so it is no index among their kind.
            function = getattr(this, "_target", None)
            function = getattr(function, "func", function)  # inside a `partial`
            self.role = {"role": getattr(function, "__name__", type(this).__name__).lstrip("_")}
        elif indexed:
            self.role = {"role": name, "index": int(indexed[2])}
        else:
            self.role = {"role": name}

    def new_span(self) -> Span:
        """Return the span of a task, which is not entered yet."""
        return span("task", "role", **self.role, model=self._has_model)

    def begin(self, result: object) -> None:
        """Begin a task, as a queue's call returns."""
        if self.role and result is not RAISED:
            self._ran_model_in_task = False
            self._span = self.new_span()
            self._span.__enter__()

    def end(self, has_result: bool) -> None:
        """End the open task. One that has neither a result nor a model's pass was no task."""
        task_span = self._span
        if task_span and (has_result or self._ran_model_in_task) and not loop.is_trainer:
            task_span.__exit__()
        elif task_span:
            task_span._cancel()
        self._span = None


_tasks = _Tasks()
os.register_at_fork(after_in_child=_tasks.reset)


def install_for_multiprocessing() -> None:
    """Hook the queues and pipes of `multiprocessing`, once it has imported them."""
    hook = Hook("Python", "roles")
    if not hook.is_off:
        loop.note_inference = _tasks.note_inference
        loop.note_optimizer = partial(_tasks.end, has_result=False)
    hook.attach("multiprocessing.queues", _hook_queues)
    hook.attach("multiprocessing.connection", _hook_pipes)
    hook.attach("multiprocessing.pool", _hook_pools)
    hook.attach("concurrent.futures.process", _hook_executors)


def install_for_ray() -> None:
    """Hook the methods of Ray's actors, and the calls that wait for them."""
    hook = Hook("Ray", "roles")
    hook.attach("ray._private.function_manager", _hook_actors)
    hook.attach("ray", _hook_ray_waits)


def _hook_queues(hook: Hook, queues: Any) -> None:
    def begin_put(*args: Any, **kwargs: Any) -> AfterCall | None:
        if _may_have_tasks():
            _tasks.take_role_of_child()
        return _begin_sending()

    hook.patch(queues.Queue, "get", _begin_receiving)
    hook.patch(queues.Queue, "put", begin_put)
    # Every pool uses these, so they give a role only to a process that runs a model.
    hook.patch(queues.SimpleQueue, "get", _begin_receiving)
    hook.patch(queues.SimpleQueue, "put", _begin_sending)


def _hook_pipes(hook: Hook, connection: Any) -> None:
    hook.patch(connection._ConnectionBase, "recv", _begin_receiving)
    hook.patch(connection._ConnectionBase, "send", _begin_sending)


def _hook_pools(hook: Hook, pool: Any) -> None:
    hook.patch(pool.ApplyResult, "wait", _begin_trainers_wait)


def _hook_executors(hook: Hook, module: Any) -> None:
    """A future of a thread is no worker's: that thread is the rank's own."""
    of_processes: weakref.WeakSet[object] = weakref.WeakSet()

    def begin_submit(*args: Any, **kwargs: Any) -> AfterCall:
        return lambda future: None if future is RAISED else of_processes.add(future)

    def begin_result(future: Any, /, *args: Any, **kwargs: Any) -> AfterCall | None:
        return _begin_trainers_wait() if future in of_processes else None

    def hook_waiter(waiter: Any) -> None:
        if waiter is not RAISED:
            hook.patch(waiter.event, "wait", _begin_trainers_wait)

    def begin_waiter(futures: Any, *args: Any, **kwargs: Any) -> AfterCall | None:
        return hook_waiter if any(future in of_processes for future in futures) else None

    hook.patch(module.ProcessPoolExecutor, "submit", begin_submit)
    hook.patch(module._base.Future, "result", begin_result)
    hook.patch(module._base, "_create_and_install_waiters", begin_waiter)  # `wait`, `as_completed`


def _may_have_tasks() -> bool:
    if process.is_loader or loop.is_trainer or loop.is_in_phase or _tasks.is_in_actor:
        return False
    return threading.current_thread() is threading.main_thread()


def _begin_receiving(*args: Any, **kwargs: Any) -> AfterCall | None:
    if not _may_have_tasks():
        return _begin_trainers_wait()
    _tasks.end(has_result=False)
    return _tasks.begin


def _begin_sending(*args: Any, **kwargs: Any) -> AfterCall | None:
    if not _may_have_tasks():
        return None
    _tasks.end(has_result=True)
    return _tasks.begin


def _begin_trainers_wait(*args: Any, **kwargs: Any) -> AfterCall | None:
    if not loop.is_between_phases:
        return None
    waiting = span("wait for worker", "wait")
    undo_if_interrupted(waiting.__exit__)
    waiting.__enter__()
    return waiting.__exit__


def _hook_ray_waits(hook: Hook, ray: Any) -> None:
    hook.patch(ray._private.worker.Worker, "get_objects", _begin_trainers_wait)
    hook.patch(ray, "wait", _begin_trainers_wait)


def _hook_actors(hook: Hook, function_manager: Any) -> None:
    manager_type = function_manager.FunctionActorManager
    make_executor = manager_type._make_actor_method_executor

    def make_traced_executor(
        manager: Any, name: str, method: Any, *args: Any, **kwargs: Any
    ) -> Any:
        executor = make_executor(manager, name, method, *args, **kwargs)
        if any(is_deferred(method) for is_deferred in _DEFERRED_KINDS) or name.startswith("__"):
            return executor
        return hook.wrap(executor, _begin_actor_method)

    manager_type._make_actor_method_executor = make_traced_executor


def _begin_actor_method(actor: object, /, *args: Any, **kwargs: Any) -> AfterCall | None:
    actor_type = type(actor)
    if actor_type.__module__.partition(".")[0] == "ray":  # one of Ray's own services
        return None
    _tasks.is_in_actor = True
    _tasks.actor_threads.add(threading.get_ident())
    is_first = not _tasks.role
    _tasks.role = {"role": actor_type.__name__}
    if process.stream:
        process.stream.ring.header[layout.STATE] = layout.RUNNING
    # The first call may turn out to be a whole training, so it is not shown while it is open.
    if is_first or loop.is_trainer:
        return partial(_end_actor_method, None)
    task_span = _tasks.new_span()
    undo_if_interrupted(task_span._cancel)
    task_span.__enter__()
    return partial(_end_actor_method, task_span)


def _end_actor_method(task_span: Span | None, result: object) -> None:
    """End the task. Ray kills its actors, so one that is idle has to look finished already."""
    if task_span and loop.is_trainer:
        task_span._cancel()
    elif task_span:
        task_span.__exit__()
    _tasks.actor_threads.discard(threading.get_ident())
    if _tasks.actor_threads:
        return
    if loop.has_updated:
        loop.finish(failed=False)
    if process.stream:
        process.stream.mark_ended(failed=result is RAISED and loop.is_trainer)
