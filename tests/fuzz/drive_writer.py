"""Random use and misuse of the C writer. test_native.py runs this under the sanitizers."""

import contextlib
import copy
import gc
import itertools
import os
import signal
import sys
import threading

import ticktrace
from tests.fuzz.mutations import number, rounds
from ticktrace import _native, _stream
from ticktrace._shared import layout


class Reentering:
    def __repr__(self):
        ticktrace.mark("inside a repr")
        return "r"

    def __del__(self):
        ticktrace.mark("inside a finalizer", n=1)


class Handle:
    """Stands for a tensor, its storage, a Work and a call's options."""

    nbytes = 8
    is_cpu = True

    def __init__(self, chance):
        self.asyncOp = chance.random() < 0.7
        self.dtype = chance.randrange(4)

    def untyped_storage(self):
        return self


class Collectives:
    """Drives the fast path of PyTorch's collectives, with functions that do anything."""

    def __init__(self, chance):
        self.chance = chance
        self.handles = []
        self.callbacks = []
        current_pass = lambda: chance.choice([-1, 1, 1, 1, 2])  # noqa: E731
        has_future = lambda work, span: self.misbehave() is None  # noqa: E731
        dtype = lambda dtype, is_sparse: self.misbehave() or b',"dtype":"int8"'  # noqa: E731
        _native.connect_torch(
            Handle, int, bool, current_pass, self.callbacks.append, has_future, dtype
        )
        self.method = _native.GroupMethod(self.misbehave, self.misbehave, "m", Collectives, 0)
        self.functional = _native.FunctionalLaunch(self.misbehave, self.misbehave, "f")
        types = _native.WaitMethod, _native.FunctionalWait
        self.waits = [each(self.misbehave, self.misbehave) for each in types]

    def misbehave(self, *arguments):
        if self.chance.random() < 0.1:
            self.act()
        if self.chance.random() < 0.05:
            raise LookupError
        return self.chance.choice([None, 1, *self.handles[-1:], *[Handle(self.chance)] * 9])

    def act(self):
        chance = self.chance
        group = 0, itertools.count(), set()
        _native.plain_groups.update(dict.fromkeys([id(self), "g"], group))
        with contextlib.suppress(LookupError, AttributeError):
            match chance.randrange(7):
                case 0 | 1:
                    self.handles.append(self.method(self, [Handle(chance)], Handle(chance)))
                case 2:
                    self.handles.append(self.functional(Handle(chance), "g"))
                case 3:
                    chance.choice(self.waits)(chance.choice(self.handles))
                case 4:
                    self.handles.pop(chance.randrange(len(self.handles) + 1))
                case 5:
                    self.callbacks.pop(0)()
                case 6:
                    _native.expire_collectives()


def text(chance):
    unit = chance.choice(["a", "é", "😀", '"', "\0", "\ud800", str(chance.random())])
    return unit * chance.choice([0, 1, 1, 2, 191, 192, 193, 500, 504, 512, 3000, 40_000])


def value(chance):
    plain = [None, True, -(1 << 63), 1 << 63, 10**30, 5e-324, -1.7e308, float("nan"), b"\xff", [{}]]
    return chance.choice([*plain, text(chance), text(chance), Reentering()])


def act(chance, spans):
    arguments = {text(chance)[:600]: value(chance) for _ in range(chance.choice([0, 0, 1, 3, 40]))}
    stream = _stream.process.current()
    header = stream.ring.header
    match chance.randrange(14):
        case 0 | 1 | 2:
            spans.append(ticktrace.span(text(chance), value(chance), **arguments).__enter__())
        case 3 if spans:
            spans.pop(chance.randrange(len(spans))).__exit__()
        case 4 if spans:
            method = chance.choice(
                ["__enter__", "__exit__", "_range", "_cancel", "_copy", "_parts"]
            )
            getattr(chance.choice(spans), method)()
        case 5 if spans:
            spans[chance.randrange(len(spans))] = copy.copy(chance.choice(spans))
        case 6:
            ticktrace.mark(text(chance), **arguments)
        case 7:
            chance.choice([ticktrace.flow_start, ticktrace.flow_end])(value(chance))
        case 8:  # as a shipper frees the ring, or as anything else that can write to the file
            word = chance.randrange(layout.ALIVE_TICK + 1)
            if word != layout.NAMES_SIZE and chance.random() < 0.5:
                header[word] = number(chance) % (1 << 63)
            else:
                header[layout.TAIL] = header[layout.HEAD]
                header[layout.TEXT_TAIL] = chance.choice([0, chance.getrandbits(32)])
        case 9 if chance.random() < 0.05:
            ticktrace.init(job=str(chance.random()))
            os.unlink(stream.ring.path)
        case 10 if chance.random() < 0.03:
            spans.extend(ticktrace.range_start("many") for _ in range(600))
        case 11:
            Reentering().cycle = [cycle := Reentering()]
            cycle.cycle = cycle
        case 12 if spans:
            ticks = (number(chance) % (1 << 64) for _ in range(2))
            chance.choice(spans)._record(*ticks, chance.choice([-1, 0, 1 << 62]))
            _native.time_collection([].append, chance.choice(["start", "stop", ""]), {})


def work(chance):
    spans = []
    collectives = Collectives(chance)
    for _ in range(300):
        act(chance, spans)
        for _ in range(chance.choice([0, 3, 30])):
            collectives.act()
    if chance.random() < 0.3:
        if not (child := os.fork()):
            for _ in range(30):
                act(chance, spans)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0


def deep(entries):
    """One span that is entered again and again, and dropped while it is open."""
    span = ticktrace.span("again")
    for _ in range(entries):
        span.__enter__()


if __name__ == "__main__":
    gc.set_threshold(5)
    sys.setswitchinterval(1e-5)
    ticktrace.mark("first")
    signal.signal(signal.SIGALRM, lambda *_: ticktrace.mark("signal", n=[1]))
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    for chance in rounds(3):
        marks = threading.Thread(target=lambda: [ticktrace.mark(str(n), n=n) for n in range(300)])
        marks.start()
        work(chance)
        marks.join()
    signal.setitimer(signal.ITIMER_REAL, 0)
    deep(300_000)
    print(_native.__file__)
