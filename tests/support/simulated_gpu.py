"""`torch.cuda` and NCCL, for a script that uses GPU 3 and never calls `set_device`.

It behaves as the real ones are known to:
- The host only queues work, and runs ahead of the device until a stream's queue is full.
- Streams run side by side, each in order. Their times are exact, on the monotonic clock.
- A collective ends on all ranks at once. Processes meet through files in the working folder.
- A synchronous collective runs on the current stream and returns no Work, nor does one in a batch.
- A graph's replay runs no Python.

What would harm a real job is noted in `gpu.harms`, since a hook would swallow an exception.
Tests put this text before their script.
"""

import collections
import contextlib
import json
import os
import pathlib
import queue
import threading
import time
import types

DEVICE = types.SimpleNamespace(index=3)
RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
QUEUED_KERNELS = 8


class _Moment:
    """A time on the device, which is known once all that it depends on is."""

    def __init__(self):
        self.is_known = threading.Event()

    def time(self):
        self.is_known.wait()
        return self.at

    def has_passed(self):
        return self.is_known.is_set() and self.at <= time.monotonic()

    def wait(self):
        time.sleep(max(self.time() - time.monotonic(), 0))


class _Stream:
    def __init__(self, device=None, priority=0):
        gpu.touch(device)
        self._work = queue.SimpleQueue()
        self._kernels = collections.deque()
        threading.Thread(target=self._work_off, daemon=True).start()

    def _work_off(self):
        free_at = 0
        while True:
            queued_at, find_end, moment = self._work.get()
            free_at = moment.at = find_end(max(free_at, queued_at))
            moment.is_known.set()

    def add(self, find_end=lambda start: start):
        moment = _Moment()
        self._work.put((time.monotonic(), find_end, moment))
        return moment

    def run(self, seconds):
        if gpu.captured is not None:
            return gpu.captured.append(seconds)
        self._kernels.append(self.add(lambda start: start + seconds))
        if len(self._kernels) > QUEUED_KERNELS:
            self._kernels.popleft().wait()

    def follow(self, moment):
        self.add(lambda start: max(start, moment.time()))

    def wait_event(self, event):
        self.follow(event.moment)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self):
        event = _Event()
        event.record(self)
        return event

    def query(self):
        return True


class _Event:
    def __init__(self, enable_timing=False):
        self.moment = None

    def record(self, stream):
        gpu.refuse_in_capture()
        self.moment = stream.add()

    def query(self):
        gpu.refuse_in_capture()
        return self.moment.has_passed()

    def elapsed_time(self, other):
        if not (self.query() and other.query()):
            gpu.harms.append("read an event that has not passed")
        return (other.moment.time() - self.moment.time()) * 1000


class _Graph:
    def capture_begin(self):
        gpu.captured = self._kernels = []

    def capture_end(self):
        gpu.captured = None

    def replay(self):
        gpu.current_stream(DEVICE).run(sum(self._kernels))


class Gpu:
    Stream = _Stream
    Event = _Event
    CUDAGraph = _Graph

    def __init__(self):
        self.harms = []
        self.captured = None
        self._current = 0

    def start(self):
        self.compute = self._stream = _Stream(DEVICE)
        self.network = _Stream(DEVICE)

    def touch(self, device=None):
        index = self._current if device is None else getattr(device, "index", device)
        if index != DEVICE.index:
            self.harms.append(f"touched GPU {index}")

    def refuse_in_capture(self):
        if self.is_current_stream_capturing():
            self.harms.append("used an event in a capture")

    def current_stream(self, device=None):
        self.touch(device)
        return self._stream

    def synchronize(self, device=None):
        self.touch(device)
        self.compute.add().wait()

    @contextlib.contextmanager
    def stream(self, stream):
        """On leaving, it sets the stream of the device that was current, and so that device."""
        before, self._stream = self._stream, stream
        yield
        self._stream = before
        self.touch()

    @contextlib.contextmanager
    def device(self, device):
        """On leaving, it makes no context."""
        self.touch(device)
        before = self._current
        self._current = getattr(device, "index", device)
        yield
        self._current = before

    def current_device(self):
        return self._current

    def device_count(self):
        return 8

    def is_initialized(self):
        return True

    def is_current_stream_capturing(self):
        return self.captured is not None


gpu = Gpu()
gpu.start()


class Tensor:
    """One number, which takes so many seconds to exchange."""

    is_cuda = True
    is_cpu = False
    is_sparse = False
    dtype = "torch.float32"
    device = DEVICE

    def __init__(self, seconds=0, value=0.0):
        self.seconds = seconds
        self._value = value
        self._copied = None

    def numel(self):
        return 1

    def element_size(self):
        return 4

    def detach(self):
        return self

    def to(self, device, non_blocking=False):
        if not non_blocking:
            gpu.harms.append("waited for the device")
        copy = Tensor(value=self._value)
        copy._copied = gpu.current_stream(DEVICE).add()
        return copy

    def tolist(self):
        if not (self._copied and self._copied.has_passed()):
            gpu.harms.append("read a value that is still on the device")
        return self._value


class _Engine:
    """Autograd's engine, which runs its callbacks in order as a backward pass ends."""

    def __init__(self):
        self.task = -1
        self._tasks = iter(range(10**9))

    def queue_callback(self, callback):
        self._callbacks.append(callback)

    def run(self, work):
        self.task, self._callbacks = next(self._tasks), []
        for each in work:
            each()
        for callback in self._callbacks:
            callback()
        self.task = -1


engine = _Engine()


class Work:
    def __init__(self, end):
        self.end = end

    def wait(self):
        gpu.current_stream(DEVICE).follow(self.end)

    def get_future(self):
        gpu.harms.append("asked for a future")
        return Future(self.end)


class Future:
    def __init__(self, end):
        self.end = end

    def then(self, callback):
        return Future(self.end)

    def wait(self):
        gpu.harms.append("waited on a future")
        gpu.current_stream(DEVICE).follow(self.end)


class Options:
    def __init__(self, is_async):
        self.asyncOp = is_async


class ProcessGroup:
    group_name = "0"
    group_desc = "default_pg"
    uid = 0

    def __init__(self):
        self._ends = []
        self._batch = None

    def _get_backend(self, device):
        return self

    def dump_status(self, include_collectives, only_active):
        """Flight Recorder's JSON, whose numbers are text and begin at 1."""
        if include_collectives:
            gpu.harms.append("had Flight Recorder query its events")
        completed = next((n for n, end in enumerate(self._ends) if not end.has_passed()), None)
        status = {
            "last_enqueued_collective": str(len(self._ends)),
            "last_completed_collective": str(len(self._ends) if completed is None else completed),
        }
        return json.dumps({"pg_status": {str(self.uid): status}}).encode()

    def rank(self):
        return RANK

    def _launch(self, tensors, is_async=True):
        seconds = sum(tensor.seconds for tensor in tensors)
        if self._batch is not None:
            return self._batch.extend(tensors)
        number = len(self._ends)
        stream = gpu.current_stream(DEVICE)
        if is_async:
            gpu.network.follow(stream.add())
            stream = gpu.network
        self._ends.append(stream.add(lambda start: _meet(number, start) + seconds))
        return Work(self._ends[-1]) if is_async else None

    def allreduce(self, tensors, options=None):
        return self._launch(tensors, not options or options.asyncOp)

    def broadcast(self, tensors):
        return self._launch(tensors)

    def barrier(self):
        return self._launch([])

    def send(self, tensors, peer, tag):
        return self._launch(tensors)

    def recv(self, tensors, peer, tag):
        return self._launch(tensors)

    def _start_coalescing(self, device):
        self._batch = []

    def _end_coalescing(self, device):
        tensors, self._batch = self._batch, None
        return self._launch(tensors)


def _meet(number, arrival):
    """Returns when the last rank has come to a collective."""
    paths = [pathlib.Path(f"collective-{number}-{rank}") for rank in range(WORLD_SIZE)]
    paths[RANK].write_text(f"{arrival}\n")
    while not all(path.exists() and path.read_text().endswith("\n") for path in paths):
        time.sleep(0.002)
    return max(float(path.read_text()) for path in paths)


world = ProcessGroup()
simulated_torch = types.SimpleNamespace(
    Tensor=Tensor,
    device=str,
    _C=types.SimpleNamespace(
        _distributed_c10d=types.SimpleNamespace(_dump_nccl_trace_json=world.dump_status),
        Future=Future,
        _collect_all=print,
        wait=print,
        _current_graph_task_id=lambda: engine.task,
        _len_torch_dispatch_stack=lambda: 0,
        _is_torch_function_mode_enabled=lambda: False,
    ),
    _guards=types.SimpleNamespace(TracingContext=types.SimpleNamespace(try_get=lambda: None)),
    autograd=types.SimpleNamespace(
        Variable=types.SimpleNamespace(_execution_engine=engine),
        backward=lambda loss, work: engine.run(work),
    ),
    distributed=types.SimpleNamespace(_broadcast_coalesced=print, _register_comm_hook=print),
    jit=types.SimpleNamespace(_builtins=types.SimpleNamespace(_find_builtin=lambda _: None)),
)
# What the hooks use of `torch.distributed.distributed_c10d`, given no back end by name.
simulated_c10d = types.SimpleNamespace(
    Work=Work,
    ProcessGroup=ProcessGroup,
    torch=simulated_torch,
    _world=types.SimpleNamespace(default_pg=world, pg_group_ranks=[world]),
    _update_default_pg=print,
    _new_group_with_tag=print,
    get_process_group_ranks=lambda group: list(range(max(WORLD_SIZE, 2))),
    get_world_size=lambda: max(WORLD_SIZE, 2),
    get_backend_config=lambda group: "cpu:gloo,cuda:nccl",
)
