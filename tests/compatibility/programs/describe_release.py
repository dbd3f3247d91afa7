"""Prints the names that the release declares, as JSON. It runs in the release's Python only."""

import json

import typer

from ticktrace._capture import settings
from ticktrace.integrations._hooks import NAMES
from ticktrace_analysis.findings import KINDS
from ticktrace_cli.main import app


def choices_of(parameter, command):
    """Those in a placeholder such as <chrome|perfetto|none>."""
    usage, _ = parameter.get_help_record(typer.Context(command))
    return usage.split()[-1].strip("<>[]").split("|") if "|" in usage else []


def describe_commands(command, words):
    flags = [
        {
            "names": [*parameter.opts, *parameter.secondary_opts],
            "takes_value": not parameter.is_flag,
            "variable": parameter.envvar,
            "choices": choices_of(parameter, command),
        }
        for parameter in command.params
        if parameter.param_type_name == "option"
    ]
    commands = {" ".join(words): flags}
    for name, subcommand in getattr(command, "commands", {}).items():
        commands |= describe_commands(subcommand, [*words, name])
    return commands


def describe_capture_settings():
    """For each setting, values that it takes: its default, and all its choices."""
    values = {name: [None] for name in settings._DEPRECATED}
    values |= {name: [default] for name, default in vars(settings.Settings()).items()}
    values["profiler_level"] += settings.LEVELS
    values["activities"] += settings.ACTIVITIES
    values["aic_metrics"] += settings.AIC_METRICS
    values["export_type"] += settings.EXPORT_TYPES
    values["host_sys"] += settings.HOST_SYS
    values["experimental_config"] = [None]
    return values


declarations = {
    "commands": describe_commands(typer.main.get_command(app), []),
    "capture_settings": describe_capture_settings(),
    "hooks": NAMES,
    "finding_kinds": KINDS,
}
print(json.dumps(declarations))
