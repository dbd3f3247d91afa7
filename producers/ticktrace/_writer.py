"""Chooses the ring's writer: the C extension, or pure Python where that is not built."""

import os

TYPE_CHECKING = False  # `typing` takes longer to import than this whole library.

native = os.environ.get("TICKTRACE_WRITER") != "python"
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

__all__ = ["backend", "native", "span"]
