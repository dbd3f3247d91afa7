"""Prints each public Python name with its parameters, as JSON. It runs in any release's Python."""

import inspect
import json
import sys
from types import ModuleType, SimpleNamespace

import ticktrace
from ticktrace import integrations


def describe_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        {"name": parameter.name, "kind": parameter.kind.name, "default": repr(parameter.default)}
        for parameter in parameters
    ]


def describe(name, value):
    names = {name: describe_parameters(value) if callable(value) else []}
    members = []
    if isinstance(value, ModuleType):
        members = value.__all__
    elif isinstance(value, type):
        members = [member for member in dir(value) if not member.startswith("_")]
    for member in members:
        names |= describe(f"{name}.{member}", getattr(value, member))
    return names


# `Callback` needs no more of MindSpore than a class to derive from.
sys.modules["mindspore"] = SimpleNamespace(train=SimpleNamespace(Callback=object))
from ticktrace.integrations import mindspore  # noqa: E402

api = {}
for module in (ticktrace, integrations, mindspore):
    api |= describe(module.__name__, module)
print(json.dumps(api))
