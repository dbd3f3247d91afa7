"""Reads a script's source, to tell whether one call's result is handed on to another call.

The result is followed from the function in which the two calls' stacks part, down to the second
call: through assignments, `for` loops and containers, in whatever order they come, and parameters.
"""

from __future__ import annotations

import ast
import linecache
import sys
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

from ticktrace._shared.interrupts import raise_if_from_handler

_STORING_METHODS = frozenset({"add", "append", "extend", "insert", "push", "put"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Place(NamedTuple):
    """Where a frame is."""

    path: str
    function: str
    line: int


Stack = tuple[Place, ...]  # the outermost frame first


def current_stack() -> Stack:
    """Return where the calling thread is, without ticktrace's own frames."""
    stack = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if not str(frame.f_globals.get("__name__")).startswith("ticktrace."):
            stack.append(Place(frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno))
        frame = frame.f_back
    return tuple(reversed(stack))


def hands_on(producer: Stack, consumer: Stack) -> bool:
    """Whether the result of the call at `producer` reaches an argument of that at `consumer`."""
    for depth, (first, second) in enumerate(zip(producer, consumer)):
        if (first.path, first.function) != (second.path, second.function):
            return False
        if first.line != second.line:
            return _reaches(first.line, consumer[depth:])
    return False


@lru_cache(maxsize=256)
def _reaches(producer_line: int, consumer: Stack) -> bool:
    try:
        nodes = _own_nodes(_read_scope(consumer[0]))
        holders = _spread(_first_holders(nodes, producer_line), nodes)
        calls = _calls_given(holders, nodes, consumer[0].line)
        for place in consumer[1:]:
            scope = _read_scope(place) if calls else None
            if not isinstance(scope, _FUNCTIONS):
                return False
            nodes = _own_nodes(scope)
            holders = _spread(_parameters_given(holders, calls, scope), nodes)
            calls = _calls_given(holders, nodes, place.line)
    except (SyntaxError, ValueError, RecursionError) as error:  # Such source tells nothing.
        raise_if_from_handler(error)
        return False
    return bool(calls)


def _first_holders(nodes: list[ast.AST], line: int) -> set[str]:
    """Return the names that get the result of this line."""
    holders: set[str] = set()
    for sources, targets in map(_flow, nodes):
        if [source for source in sources if _has(source, line)]:
            holders |= _names_written(targets)
    return holders


def _spread(holders: set[str], nodes: list[ast.AST]) -> set[str]:
    """Return these names, and those that get anything that is made from them."""
    flows = [(_names_read(read), _names_written(written)) for read, written in map(_flow, nodes)]
    while True:
        reached = {name for read, written in flows if read & holders for name in written}
        if reached <= holders:
            return holders
        holders = holders | reached


def _calls_given(holders: set[str], nodes: list[ast.AST], line: int) -> list[ast.Call]:
    """Return the calls on a line that have one of these names in their arguments."""
    calls = [node for node in nodes if isinstance(node, ast.Call) and _has(node, line)]
    return [call for call in calls if holders & _names_read(_arguments(call))]


def _parameters_given(
    holders: set[str], calls: list[ast.Call], function: ast.FunctionDef | ast.AsyncFunctionDef
) -> set[str]:
    """Return the function's parameters to which the outermost call passes one of these names."""
    call = calls[0]
    positional = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
    if positional and positional[0] in ("self", "cls"):
        del positional[0]
    if function.args.vararg:
        positional += [function.args.vararg.arg] * len(call.args)
    given = set()
    for index, argument in enumerate(call.args):
        if holders & _names_read([argument]):
            is_unpacked = isinstance(argument, ast.Starred)
            given.update(positional[index:] if is_unpacked else positional[index : index + 1])
    for keyword in call.keywords:
        if keyword.arg and holders & _names_read([keyword.value]):
            given.add(keyword.arg)
    return given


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


def _names_written(targets: list[ast.expr]) -> set[str]:
    names: set[str] = set()
    for target in targets:
        if isinstance(target, (ast.Tuple, ast.List)):
            names |= _names_written(target.elts)
        elif isinstance(target, (ast.Subscript, ast.Starred)):
            names |= _names_written([target.value])
        else:
            names.add(ast.unparse(target))
    return names - {"_", "torch"}  # `torch.add` stores nothing.


def _names_read(expressions: list[ast.expr]) -> set[str]:
    """Return names such as `self.buffer`, and each beginning of one."""
    nodes = [node for expression in expressions for node in ast.walk(expression)]
    return {ast.unparse(node) for node in nodes if isinstance(node, (ast.Name, ast.Attribute))}


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _read_scope(place: Place) -> ast.AST:
    """Return the innermost function that has this line, or else the module."""
    module = ast.parse("".join(linecache.getlines(place.path)), place.path)
    functions = [node for node in ast.walk(module) if isinstance(node, _FUNCTIONS)]
    around = [function for function in functions if _has(function, place.line)]
    return around[-1] if around else module


def _own_nodes(scope: ast.AST) -> list[ast.AST]:
    """Return a scope's nodes, the outer ones first, but not those of its own functions."""
    nodes = [scope]
    for node in nodes:
        nodes += [each for each in ast.iter_child_nodes(node) if not isinstance(each, _FUNCTIONS)]
    return nodes


def _has(node: ast.expr | ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
