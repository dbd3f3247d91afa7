"""This process's stream: its start, its end, and the hooks that the writer calls."""

from __future__ import annotations

import atexit
import os
import sys
import time
from _thread import RLock, get_native_id

from ticktrace import _writer
from ticktrace._decorate import decorate, is_function
from ticktrace._ring import Ring
from ticktrace._shared import layout, process_identity, ring_folder
from ticktrace._shared.interrupts import raise_if_from_handler
from ticktrace._shared.text import as_name, encode_args
from ticktrace._shared.warn import warn_once

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ticktrace._capture.capture import Capture
    from ticktrace._capture.requests import Requests
    from ticktrace._native import Span
    from ticktrace._training import Entry
    from ticktrace.integrations._loop import Loop

_TEND_SECONDS, _LONGEST_TEND_SECONDS = 2, 600

# Releasing these would close descriptors that the program may have closed and used again.
_inherited: list[object] = []


class Stream:
    def __init__(self, identity: dict[str, object], small: bool) -> None:
        self.identity = identity
        self.description = {**identity, **process_identity.hints()}  # for its ring and its captures
        self.names: dict[str, int] = {}
        self.next_step = process_identity.first_step()
        self.open_steps: list[int] = []
        self.groups: dict[object, Callable[[], int]] = {}
        self.own_steps = False  # The script records its steps, so the hooks do not.
        self.own_collectives: set[Entry] = set()  # those that the script has open
        self.entries: dict[Entry, None] = {}  # the script's open steps and collectives, in order
        self.loop: Loop | None = None
        self.captures: tuple[Capture, ...] = ()
        self._requests: Requests | None = None
        self._requests_seen = 0
        self._environment = ring_folder.shipper_environment()
        self.ring = Ring(ring_folder.path_from_environment(), self.description, small)
        self._alive_tick, self._tended_at, self._pause = 0, time.monotonic(), _TEND_SECONDS

    def open_step(self, number: int) -> None:
        for entry in list(self.entries):
            if entry.is_abandoned:
                entry.end(keep=True)
        if not self.open_steps:
            for capture in self.current_captures():
                capture.before_step(number)
        self.next_step = number + 1
        self.open_steps.append(number)
        self.ring.header[layout.STEP] = number

    def close_step(self, number: int, happened: bool) -> None:
        """A step that has not happened gives its number back. It may be closed already."""
        if not happened and self.next_step == number + 1:
            self.next_step = number
        # Not always the innermost: a loop left by `break` may be closed during a later step.
        if number in self.open_steps:
            self.open_steps.remove(number)
        self.ring.header[layout.STEP] = (self.open_steps or [layout.NO_STEP])[-1]
        for capture in () if self.open_steps else self.captures:
            capture.after_step(number, happened)

    def current_captures(self) -> tuple[Capture, ...]:
        """With those that the shipper has asked for since the last call."""
        if (count := self.ring.header[layout.REQUESTS]) != self._requests_seen:
            from ticktrace._capture.requests import Requests

            self._requests_seen, self._requests = count, self._requests or Requests(self)
            self._requests.read()
        return self.captures

    def wind_up(self, failed: bool) -> None:
        if self.loop:
            self.loop.rest(failed)
        for capture in self.captures:
            capture.stop()

    def ensure_shipper(self) -> None:
        folder = self.ring.folder
        if ring_folder.shipper_is_external():
            return
        try:
            ring_folder.ensure_shipper(folder, self._environment)
        except Exception as error:
            raise_if_from_handler(error)
            warn_once(
                "shipper",
                f"no shipper: {error}. Events wait for `ticktrace ship --ring-dir {folder}`",
            )

    def tend(self) -> None:
        """Replaces a shipper that has stopped looking at the ring, ever more rarely if in vain."""
        now, tick = time.monotonic(), self.ring.header[layout.ALIVE_TICK]
        if tick != self._alive_tick:
            self._alive_tick, self._tended_at, self._pause = tick, now, _TEND_SECONDS
        elif now - self._tended_at >= self._pause and not ring_folder.shipper_is_external():
            self._tended_at, self._pause = now, min(2 * self._pause, _LONGEST_TEND_SECONDS)
            if self._pause > 8 * _TEND_SECONDS:
                log = os.path.join(self.ring.folder, ring_folder.SHIPPER_LOG)
                warn_once("shipper", f"nothing ships this process's events; see {log}")
            self.ensure_shipper()

    def end(self, failed: bool = False) -> None:
        header = self.ring.header
        if header[layout.STATE] != layout.FAILED:
            header[layout.STATE] = layout.FAILED if failed else layout.FINISHED


class _Process:
    """All of the library's state. No method raises for a fault of the library's own."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.stream: Stream | None = None
        self.off = self.is_loader = False
        # `busy` under the lock means that a signal handler or a finalizer interrupted its holder.
        self.lock, self.busy = RLock(), False
        self.missed = 0

    def leave_parent(self) -> None:
        if self.pid != os.getpid():
            _inherited.append(self.stream)
            _Process.__init__(self)

    def current(self) -> Stream | None:
        if self.stream is None and not self.off:
            self._start()
        return self.stream

    def finish(self) -> None:
        stream = self.stream
        if stream is None or self.pid != os.getpid():
            return
        # multiprocessing catches a child's exception, but runs its finalizers while that unwinds.
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        clean = error is None or (isinstance(error, SystemExit) and not error.code)
        failed = not clean and not hasattr(sys, "ps1")
        stream.wind_up(failed)
        stream.end(failed)
        if os.path.exists(stream.ring.path):
            stream.ensure_shipper()  # The first one may be gone by now.
        else:
            warn_once(
                "gone", "events were lost: this process's ring was removed or its lock closed"
            )

    def restart(self) -> None:
        with self.lock:
            if self.stream and not self.busy:
                self.stream.wind_up(failed=False)
                stream, self.stream = self.stream, None
                _writer.backend.detach(False)
                stream.end()
                stream.ring.abandon()
            self.current()

    def _start(self) -> bool:
        with self.lock:
            if self.busy:
                return False
            if self.stream or self.off:
                return True
            try:
                self.busy = True
                self.stream = (
                    None if disabled() else Stream(process_identity.identity(), self.is_loader)
                )
            except Exception as error:
                raise_if_from_handler(error)
                warn_once("ring", f"tracing is off in this process: cannot make a ring: {error}")
            finally:
                self.busy = False
            stream = self.stream
            if stream is None:
                self.off = True
                _writer.backend.detach(True)
                return True
            stream.ring.header[layout.DROPPED] += self.missed
            self.missed = 0
        if not _writer.native:
            warn_once(
                "writer", "using the pure-Python writer, which is slower than the C extension"
            )
        # A child that multiprocessing forked runs these finalizers, but not atexit's.
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, self.finish, exitpriority=-100)
        stream.ensure_shipper()
        return True

    def add_name(self, name: str, tid: int = 0) -> int | None:
        with self.lock:
            if self.busy or self.stream is None:
                return None
            try:
                self.busy = True
                ref = self.stream.ring.add_name(as_name(name), tid)
                if ref is not None and not tid:
                    self.stream.names[name] = ref
                return ref
            finally:
                self.busy = False

    # The writer's hooks.

    def start(self) -> None:
        self.leave_parent()
        if not self._start():
            self.missed += 1

    def tend(self) -> None:
        """About once a second, while events are recorded."""
        if stream := self.stream:
            stream.tend()

    def intern(self, name: str) -> int | bytes:
        """A name's offset in the table, or the bytes to write with the event."""
        stream = self.stream
        ref = (stream and stream.names.get(name)) or self.add_name(name)
        return ref or as_name(name).encode() + layout.INLINE_END

    def register_thread(self) -> int:
        tid = get_native_id() & 0xFFFFFFFF
        threading = sys.modules.get("threading")
        if threading and hasattr(threading, "current_thread"):
            self.add_name(threading.current_thread().name, tid)
        else:
            self.add_name("MainThread" if tid == self.pid else "", tid)
        return tid

    def span(self, /, *given: Any, **args: object) -> object:
        """Once the name is given by position, `name=` is an argument like any other."""
        if len(given) > 2 or not (given or "name" in args):
            raise TypeError("span() takes a name, a category, and arguments by keyword")
        name = given[0] if given else args.pop("name")
        category = given[1] if len(given) == 2 else args.pop("category", "user")
        if given and is_function(name) and not args:
            return self.decorate(self.make_span(given[0].__qualname__, category, args), given[0])
        return self.make_span(name, category, args)

    def make_span(self, name: object, category: object, args: dict[str, object]) -> Span:
        text = b"" if self.off else encode_args(args)
        return _writer.backend.make_span(as_name(name), as_name(category), text)

    def decorate(self, span: Span, function: Callable[..., object]) -> object:
        return decorate(span._copy, function)


process = _Process()
_writer.backend.set_hooks(process)
os.register_at_fork(after_in_child=process.leave_parent)
atexit.register(process.finish)


def init(
    job: str | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    attempt: str | None = None,
) -> None:
    """Name this process and the processes that it starts, overriding the environment.

    Optional. If events were already recorded under another identity, a new stream begins.
    """
    if disabled():
        return
    process_identity.give({"job": job, "rank": rank, "world_size": world_size, "attempt": attempt})
    stream = process.stream
    if stream is None or stream.identity != process_identity.identity():
        process.restart()


def flush(timeout: float | None = 5.0) -> bool:
    """Wait until every event so far is in the log; False if `timeout` seconds pass first.

    This is the only call that waits. Exit does not need it.
    """
    stream = process.stream
    if stream is None:
        return disabled() or not process.off
    header, token = stream.ring.header, time.monotonic_ns()
    began, head = time.monotonic(), header[layout.HEAD]
    stream.ensure_shipper()
    while header[layout.FLUSH_DONE] < token or header[layout.TAIL] < head:
        header[layout.FLUSH_ASKED] = max(token, header[layout.FLUSH_ASKED])
        if timeout is not None and time.monotonic() - began >= timeout:
            return False
        time.sleep(0.005)
    return True


def disabled() -> bool:
    return os.environ.get("TICKTRACE_DISABLE", "").lower() not in ("", "0", "false", "no")
