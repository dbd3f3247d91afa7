"""The time that `torch.compile` takes to compile, and to compile again."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ticktrace._writer import span
from ticktrace.integrations._hooks import Hook
from ticktrace.integrations._phases import COMPILE

if TYPE_CHECKING:
    from ticktrace._native import Span


def hook_compiler(hook: Hook, callback: Any) -> None:
    """Time each outermost compilation.

    This wraps what runs the compiler's callbacks, since `torch._dynamo.reset()` removes those.
    """
    open_spans: list[Span] = []

    def end(*args: Any) -> None:
        while open_spans:
            open_spans.pop().__exit__()

    def begin(handler: Any, about: Any = None) -> None:
        end()
        args: dict[str, object] = {}
        if about:
            args = {"compile_id": about.compile_id, "trigger": about.callback_trigger.name}
        open_spans.append(span(COMPILE, "compile", **args))
        open_spans[-1].__enter__()

    hook.patch(callback.CompilationCallbackHandler, "run_start_callbacks", begin)
    hook.patch(callback.CompilationCallbackHandler, "run_end_callbacks", end)
