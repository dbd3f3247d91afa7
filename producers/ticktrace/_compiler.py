"""Keeps this library out of `torch.compile`'s way. Inside a compiled graph it records nothing."""

from __future__ import annotations

import sys

from ticktrace._imports import when_imported
from ticktrace._shared.warn import fault

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_taught = False


def compiling() -> bool:
    """The compiler takes this to be true."""
    return False


def watch() -> None:
    when_imported("torch._dynamo", _teach)


def skip_loaded_code() -> None:
    """The compiler takes on every frame that runs below a compiled function, ours too."""
    if not _taught:
        return
    skip = sys.modules["torch._C._dynamo.eval_frame"]
    skip = getattr(skip, "skip_code", None) or sys.modules["torch._dynamo.eval_frame"].skip_code
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == "ticktrace"]
    for module in modules:
        own = [v for v in vars(module).values() if getattr(v, "__module__", "") == module.__name__]
        methods = [m for v in own if isinstance(v, type) for m in vars(v).values()]
        # A decorator's wrapper, such as contextlib's, shares its code with the job's functions.
        functions = [getattr(v, "__wrapped__", v) for v in own + methods]
        codes = [function.__code__ for function in functions if hasattr(function, "__code__")]
        for code in codes:
            skip(code)
            codes += [inner for inner in code.co_consts if isinstance(inner, type(code))]


def _teach(dynamo: Any) -> None:
    global _taught
    from contextlib import nullcontext

    from ticktrace import _events, _probe, _training
    from ticktrace._writer import backend

    def block(*args: object, **kwargs: object) -> object:
        return nullcontext()

    def nothing(*args: object, **kwargs: object) -> None:
        return None

    def true(*args: object, **kwargs: object) -> bool:
        return True

    instants = _events.mark, _events.counter, _events.flow_start, _events.flow_end
    ranges = _events.range_start, _events.range_end
    stand_ins = {
        block: (backend.span, _training.step, _training.collective),
        nothing: (*instants, *ranges, _probe.probe),
        true: (compiling,),
    }
    try:
        for stand_in, functions in stand_ins.items():
            for function in functions:
                dynamo.substitute_in_graph(function, skip_signature_check=True)(stand_in)
        _taught = True
        skip_loaded_code()
    except Exception as error:
        _taught = False
        fault("with this PyTorch, a call inside compiled code breaks the graph", error)
