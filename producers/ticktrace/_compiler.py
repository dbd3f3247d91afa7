"""Keeps this library out of `torch.compile`'s way. Inside a compiled graph it records nothing."""

from __future__ import annotations

import sys

from ticktrace._imports import when_imported
from ticktrace._shared.warn import report_fault

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from types import ModuleType
    from typing import Any

    _Functions = Sequence[Callable[..., object]]

_has_substitutes = False  # The compiler is loaded, and has accepted them.


def compiling() -> bool:
    """Whether `torch.compile` is tracing the caller: it replaces this function with a true one.

    Decorated functions that users have pickled by value name this function and this module.
    """
    return False


def replace_in_graphs(*, blocks: _Functions, calls: _Functions) -> None:
    """Have the compiler, once it is imported, replace these functions with ones that do nothing.

    `blocks` return context managers. The replacements of `calls` return None.
    """
    when_imported("torch._dynamo", lambda dynamo: _register_substitutes(dynamo, blocks, calls))


def skip_loaded_code() -> None:
    """Tell the compiler not to compile any of the library's modules that are loaded so far.

    It would take on every frame that runs below a compiled function, ours too. So code that is
    loaded lazily calls this again.
    """
    if not _has_substitutes:
        return
    # Which module has this function depends on PyTorch's version.
    skip_code = getattr(sys.modules["torch._C._dynamo.eval_frame"], "skip_code", None)
    if not skip_code:
        skip_code = sys.modules["torch._dynamo.eval_frame"].skip_code
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "ticktrace":
            _skip_module(module, skip_code)


def _skip_module(module: ModuleType, skip_code: Callable[[Any], object]) -> None:
    """Call `skip_code` for a module's functions and methods, and for those nested in them."""
    definitions = [
        value
        for value in vars(module).values()
        if getattr(value, "__module__", "") == module.__name__
    ]
    classes = [value for value in definitions if isinstance(value, type)]
    methods = [method for cls in classes for method in vars(cls).values()]
    # A decorator's wrapper, such as contextlib's, shares its code with the job's functions.
    functions = [getattr(value, "__wrapped__", value) for value in definitions + methods]
    codes = [function.__code__ for function in functions if hasattr(function, "__code__")]
    while codes:
        code = codes.pop()
        skip_code(code)
        codes += [constant for constant in code.co_consts if isinstance(constant, type(code))]


def _register_substitutes(dynamo: Any, blocks: _Functions, calls: _Functions) -> None:
    global _has_substitutes
    from contextlib import nullcontext

    def empty_block(*args: object, **kwargs: object) -> object:
        return nullcontext()

    def do_nothing(*args: object, **kwargs: object) -> None:
        return None

    def always_true(*args: object, **kwargs: object) -> bool:
        return True

    substitutes = {empty_block: blocks, do_nothing: calls, always_true: (compiling,)}
    try:
        for substitute, functions in substitutes.items():
            for function in functions:
                dynamo.substitute_in_graph(function, skip_signature_check=True)(substitute)
        _has_substitutes = True
        skip_loaded_code()
    except Exception as error:
        _has_substitutes = False
        report_fault("with this PyTorch, a call inside compiled code breaks the graph", error)
