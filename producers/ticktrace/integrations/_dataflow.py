"""Reads a script's source, to tell whether one call's result is handed on to another call.

Only the function in which the two calls' stacks part is read. A value is followed through its
assignments, `for` loops and containers, in whatever order they come.
"""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType

from ticktrace._shared.interrupts import raise_if_from_handler

# For each frame, the outermost first: its file, the first line of its code, and the line it is at.
Stack = tuple[tuple[str, int, int], ...]

_STORING_METHODS = frozenset({"add", "append", "extend", "insert", "push", "put"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def current_stack() -> Stack:
    """Return where the calling thread is. It keeps no frame alive."""
    stack = []
    frame: FrameType | None = sys._getframe()
    while frame:
        stack.append((frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lineno))
        frame = frame.f_back
    return tuple(reversed(stack))


def hands_on(producer: Stack, consumer: Stack) -> bool:
    """Whether the result of the call at `producer` reaches an argument of that at `consumer`."""
    for producer_frame, consumer_frame in zip(producer, consumer):
        path, first_line, producer_line = producer_frame
        other_path, other_first_line, consumer_line = consumer_frame
        if (path, first_line) != (other_path, other_first_line):
            return False
        if producer_line != consumer_line:
            return _reaches(path, producer_line, consumer_line)
    return False


@lru_cache(maxsize=256)
def _reaches(path: str, producer_line: int, consumer_line: int) -> bool:
    try:
        module = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError) as error:  # The file has changed since it was run.
        raise_if_from_handler(error)
        return False
    nodes = list(_own_nodes(_scope_of(module, producer_line)))
    holders = _holders_of_result(nodes, producer_line)
    calls = (node for node in nodes if isinstance(node, ast.Call) and _has(node, consumer_line))
    return any(holders & _names_read(_arguments(call)) for call in calls)


def _holders_of_result(nodes: list[ast.AST], line: int) -> set[str]:
    """Return the names that get the result of this line, or anything that is made from it."""
    holders: set[str] = set()
    flows = []
    for node in nodes:
        sources, targets = _flow(node)
        written = {name for target in targets for name in _names_written(target)}
        if any(_has(source, line) for source in sources):
            holders |= written
        elif written:
            flows.append((_names_read(sources), written))
    while True:
        reached = {name for read, written in flows if read & holders for name in written}
        if reached <= holders:
            return holders
        holders |= reached


def _flow(node: ast.AST) -> tuple[list[ast.expr], list[ast.expr]]:
    """Return the expressions that a node takes values from, and those that it puts them in."""
    if isinstance(node, ast.Assign):
        return [node.value], node.targets
    if isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value:
        return [node.value], [node.target]
    if isinstance(node, ast.For):
        return [node.iter], [node.target]
    if (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and node.func.attr in _STORING_METHODS
    ):
        return _arguments(node), [node.func.value]
    return [], []


def _names_written(target: ast.expr) -> list[str]:
    if isinstance(target, (ast.Tuple, ast.List)):
        return [name for item in target.elts for name in _names_written(item)]
    if isinstance(target, (ast.Subscript, ast.Starred)):
        return _names_written(target.value)
    name = ast.unparse(target)
    return [] if name in ("_", "torch") else [name]  # `torch.add` stores nothing.


def _names_read(expressions: list[ast.expr]) -> set[str]:
    """Return names such as `self.buffer`, and each beginning of one."""
    nodes = (node for expression in expressions for node in ast.walk(expression))
    return {ast.unparse(node) for node in nodes if isinstance(node, (ast.Name, ast.Attribute))}


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _scope_of(module: ast.Module, line: int) -> ast.AST:
    """Return the innermost function that has this line, or else the module."""
    around = [
        node for node in ast.walk(module) if isinstance(node, _FUNCTIONS) and _has(node, line)
    ]
    return around[-1] if around else module


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield a scope's nodes, but not those of the functions that it defines."""
    for child in ast.iter_child_nodes(scope):
        if not isinstance(child, _FUNCTIONS):
            yield child
            yield from _own_nodes(child)


def _has(node: ast.expr | ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
