"""Chooses the ring's writer: the C extension, or pure Python where that is not built."""

import copyreg
import os
import sys

TYPE_CHECKING = False  # `typing` takes longer to import than this whole library.

# A free-threaded Python would load an abi3 extension that was copied in, and crash.
native = os.environ.get("TICKTRACE_WRITER") != "python" and "t" not in getattr(sys, "abiflags", "")
if TYPE_CHECKING:
    from ticktrace import _native as backend
else:
    try:
        if native:
            import ticktrace._native as backend
    except ImportError:
        native = False
    if not native:
        import ticktrace._fallback as backend

span = backend.span


def _rebuild(name: str, category: str, args: bytes) -> "backend.Span":
    return backend.make_span(name, category, args)


# Models that hold a span get deep-copied, and decorated functions get pickled. A copy is closed.
copyreg.pickle(backend.Span, lambda original: (_rebuild, original._parts()))

__all__ = ["backend", "native", "span"]
