"""The wait for a batch, the worker that made it, and how many more are ready."""

from __future__ import annotations

import os
from typing import Any

from ticktrace._events import flow_end, flow_start
from ticktrace._shared import layout
from ticktrace._stream import process
from ticktrace._writer import span
from ticktrace.integrations._hooks import RAISED, End, Hook, if_cut_short
from ticktrace.integrations._loop import loop

_COUNT = "_ticktrace_batches"


def hook_wait(hook: Hook, module: Any) -> None:
    hook.patch(module.DataLoader, "__iter__", lambda loader: loop.data(id(loader.dataset)))
    hook.patch(module._BaseDataLoaderIter, "__next__", lambda it: loop.data(id(it._dataset)))


def hook_workers(hook: Hook, module: Any) -> None:
    """A worker's batches arrive in the order that it made them, so both sides count alike."""
    workers, fetchers = module._utils.worker, module._utils.fetch

    def begin_worker(*args: Any, **kwargs: Any) -> None:
        process.is_loader = True

    def begin_fetch(fetcher: Any, *args: Any, **kwargs: Any) -> End | None:
        if not process.is_loader:
            return None
        number = vars(fetcher)[_COUNT] = vars(fetcher).get(_COUNT, 0) + 1
        timed = span("fetch", "data")
        if_cut_short(timed.__exit__)
        timed.__enter__()

        def end(result: object) -> None:
            if result is not RAISED:
                flow_start(f"{os.getpid()}.{number}", "batch", "rank")
            timed.__exit__()

        return end

    def begin_epoch(iterator: Any, *args: Any, **kwargs: Any) -> None:
        vars(iterator)[_COUNT] = [0] * iterator._num_workers

    def begin_wait(iterator: Any) -> None:
        ready = len(iterator._task_info) - iterator._tasks_outstanding
        ready += iterator._data_queue.qsize()
        capacity = iterator._prefetch_factor * iterator._num_workers
        if iterator._task_info:  # At the end of an epoch an empty queue says nothing.
            depth = span("prefetch queue", "data", capacity=capacity)
            depth._instant(layout.COUNTER, 0, min(max(ready, 0), capacity))

    def take(iterator: Any, data: Any, worker: int) -> None:
        if counts := vars(iterator).get(_COUNT):
            counts[worker] += 1
            flow_end(f"{iterator._workers[worker].pid}.{counts[worker]}", "batch", "rank")

    hook.patch(workers, "_worker_loop", begin_worker)
    hook.patch(fetchers._MapDatasetFetcher, "fetch", begin_fetch)
    hook.patch(fetchers._IterableDatasetFetcher, "fetch", begin_fetch)
    hook.patch(module._MultiProcessingDataLoaderIter, "_reset", begin_epoch)
    hook.patch(module._MultiProcessingDataLoaderIter, "_next_data", begin_wait)
    hook.patch(module._MultiProcessingDataLoaderIter, "_process_data", take)
