"""Chooses the ring's writer: the C extension, or pure Python where that is not built."""

import copyreg

from ticktrace._shared.tick_source import uses_extension

TYPE_CHECKING = False  # `typing` takes longer to import than this whole library.

if TYPE_CHECKING or uses_extension:
    import ticktrace._native as backend
else:
    import ticktrace._fallback as backend

__all__ = ["backend", "span"]

span = backend.span


def _rebuild(name: str, category: str, args: bytes) -> "backend.Span":
    """Make a span of its pickled parts. Users' pickles name this function and this module."""
    return backend.make_span(name, category, args)


# Models that hold a span get deep-copied, and decorated functions get pickled. A copy is closed.
copyreg.pickle(backend.Span, lambda original: (_rebuild, original._parts()))
