"""Lets a context manager time every call of a function."""

from __future__ import annotations

from ticktrace._compiler import compiling

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager
    from typing import Any


def is_function(value: object) -> bool:
    """Whether a first argument shows that a decorator is being used without parentheses."""
    return callable(value) and hasattr(value, "__qualname__") and not isinstance(value, type)


def decorate(block: Callable[[], AbstractContextManager[object]], function: Any) -> Any:
    """Wrap `function` so that each call runs inside a new `block()`.

    Coroutines and generators are timed until they finish, not until they are created.
    """
    import functools
    import inspect

    def plain(*args: Any, **kwargs: Any) -> Any:
        if compiling():
            return function(*args, **kwargs)
        with block():
            return function(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with block():
            return await function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        with block():
            return (yield from function(*args, **kwargs))

    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        with block():  # There is no `yield from` for these: this loop spells it out.
            inner = function(*args, **kwargs)
            resume = inner.asend(None)
            while True:
                try:
                    item = await resume
                except StopAsyncIteration:
                    return
                try:
                    resume = inner.asend((yield item))
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    resume = inner.athrow(error)

    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(decorate(block, function.__func__))
    wrapper: Callable[..., Any] = plain
    if inspect.iscoroutinefunction(function):
        wrapper = coroutine
    elif inspect.isgeneratorfunction(function):
        wrapper = generator
    elif inspect.isasyncgenfunction(function):
        wrapper = async_generator
    return functools.wraps(function)(wrapper)
