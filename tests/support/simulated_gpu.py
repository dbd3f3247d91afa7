"""`torch.cuda` and NCCL, for a script that uses GPU 3 and never calls `set_device`.

Streams run their work in order, on the monotonic clock. What would harm a real job is noted in
`gpu.harms`, since a hook would swallow an exception. Tests put this text before their script.
"""

import contextlib
import time
import types

DEVICE = types.SimpleNamespace(index=3)


class Gpu:
    def __init__(self):
        self.harms = []
        self._current = 0
        self.compute = self.Stream(DEVICE)
        self.network = self.Stream(DEVICE)

    def touch(self, device=None):
        index = self._current if device is None else getattr(device, "index", device)
        if index != DEVICE.index:
            self.harms.append(f"touched GPU {index}")

    def Stream(self, device=None, priority=0):  # noqa: N802
        self.touch(device)
        return _Stream()

    def Event(self, enable_timing):  # noqa: N802
        return _Event()

    def current_stream(self, device=None):
        self.touch(device)
        return self.compute

    def synchronize(self, device=None):
        self.touch(device)

    @contextlib.contextmanager
    def stream(self, stream):
        """On leaving, it sets the stream of the device that was current, and so that device."""
        yield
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
        return False


class _Stream:
    free_at = 0

    def run(self, seconds, after=0):
        self.free_at = max(self.free_at, after, time.monotonic()) + seconds
        return self.free_at

    def query(self):
        return self.free_at <= time.monotonic()


class _Event:
    def record(self, stream):
        self.at = stream.run(0)

    def query(self):
        return self.at <= time.monotonic()

    def elapsed_time(self, other):
        assert self.query()
        assert other.query()
        return (other.at - self.at) * 1000


gpu = Gpu()


class Tensor:
    """It takes so many seconds to exchange."""

    is_cuda = True
    is_sparse = False
    device = DEVICE

    def __init__(self, seconds):
        self.seconds = seconds

    def numel(self):
        return 1

    def element_size(self):
        return 4


class _Future:
    def done(self):
        return True

    def wait(self):
        gpu.harms.append("waited on a future")

    def add_done_callback(self, callback):
        gpu.harms.append("gave a future a callback")


def distributed(backend, config):
    """What the hooks use of `torch.distributed.distributed_c10d`."""

    class Work:
        def __init__(self, tensors):
            seconds = sum(tensor.seconds for tensor in tensors)
            self._ends_at = gpu.network.run(seconds, after=gpu.compute.free_at)

        def wait(self):
            gpu.compute.run(0, after=self._ends_at)

        def get_future(self):
            gpu.harms.append("asked for a future")
            return _Future()

    class ProcessGroup:
        def allreduce(self, tensors):
            return Work(tensors)

        def broadcast(self, tensors):
            return Work(tensors)

        def barrier(self):
            return Work([])

        def wait_for_all(self):
            """As DDP's reducer does, out of the hooks' sight."""
            gpu.compute.run(0, after=gpu.network.free_at)

    world = ProcessGroup()
    functions = types.SimpleNamespace(_broadcast_coalesced=print)
    return types.SimpleNamespace(
        Work=Work,
        ProcessGroup=ProcessGroup,
        new_world=lambda: world,
        torch=types.SimpleNamespace(distributed=functions),
        _world=types.SimpleNamespace(default_pg=world, pg_group_ranks=[world]),
        _update_default_pg=print,
        get_process_group_ranks=lambda group: [0, 1],
        get_world_size=lambda: 2,
        get_backend=lambda group: backend,
        get_backend_config=lambda group: config,
    )
