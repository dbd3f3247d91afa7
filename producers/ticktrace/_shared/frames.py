"""Python stacks as text. A frame is `function (file:line)`, and the innermost comes first."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_MAX_FRAMES = 16
_INNERMOST_FRAMES = 6  # that are kept whoever wrote them
_MAX_NAME_CHARACTERS = 100
_MAX_FILE_CHARACTERS = 200

_INSTALLED = ("/site-packages/", "/dist-packages/")
_PYTHON_AND_PYTORCH = ("(<frozen ", "(torch/", "-packages/torch/")


def describe(function: str, file: str, line: object) -> str:
    """Return one frame as text."""
    return f"{function[:_MAX_NAME_CHARACTERS]} ({file[-_MAX_FILE_CHARACTERS:]}:{line})"


def shorten(stack: Iterable[str]) -> list[str]:
    """Return a stack's innermost frames, and the user's own beyond those, without ticktrace's."""
    frames = [frame for frame in stack if not _is_ticktraces(frame)]
    outer = frames[_INNERMOST_FRAMES:]
    users = [frame for frame in outer if _is_users(frame)] or list(filter(_is_callers, outer))
    return (frames[:_INNERMOST_FRAMES] + users)[:_MAX_FRAMES]


def of_user(stack: list[str]) -> list[str]:
    """Return the frames of the user's code, or else the nearest thing to those."""
    return list(filter(_is_users, stack)) or list(filter(_is_callers, stack)) or stack


def call_site(stack: list[str]) -> str:
    """Return the innermost frame of the user's code; "" for none."""
    return next(iter(of_user(stack)), "")


def _is_users(frame: str) -> bool:
    return _is_callers(frame) and not any(folder in frame for folder in _INSTALLED)


def _is_callers(frame: str) -> bool:
    """Whether it is neither Python's nor PyTorch's. A user's code may be an installed package."""
    if any(mark in frame for mark in _PYTHON_AND_PYTORCH):
        return False
    is_in_python = "/lib/python3" in frame or "/lib64/python3" in frame
    return not is_in_python or any(folder in frame for folder in _INSTALLED)


def _is_ticktraces(frame: str) -> bool:
    return "/ticktrace/_" in frame or "/ticktrace/integrations/" in frame
