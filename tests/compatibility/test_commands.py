"""The release's commands, with their flags, the flags' variables and their choices."""

import re

import pytest

from tests.compatibility import release
from tests.compatibility.changelog import assert_none_lost

pytestmark = pytest.mark.slow

# A row of `--help` begins with a flag, and goes on until the next that does.
HELP_ROW_START = re.compile(r"^│ [* ]{0,3}(?=--)", re.MULTILINE)


def help_text(deployment, command, arguments=()):
    """None if the command line is refused. `--help` comes into effect only once that is parsed."""
    try:
        return deployment.command(*command.split(), *arguments, "--help", COLUMNS="400").stdout
    except AssertionError:
        return None


def argument(name, flag):
    return [name, "value"] if flag["takes_value"] else [name]


def lost_names(deployment, command, flags):
    """Those of the command, of its flags and of their variables and choices that are gone."""
    spellings = [(name, flag) for flag in flags for name in flag["names"]]
    arguments = [word for name, flag in spellings for word in argument(name, flag)]
    text = help_text(deployment, command, arguments)
    lost = set()
    if text is None:
        text = help_text(deployment, command)
        if text is None:
            return {command}
        for name, flag in spellings:
            if help_text(deployment, command, argument(name, flag)) is None:
                lost.add(name)

    rows = {row.split()[0]: row for row in HELP_ROW_START.split(text)[1:]}
    for flag in flags:
        name = flag["names"][0]
        words = re.findall(r"[\w-]+", rows.get(name, ""))
        if flag["variable"] and flag["variable"] not in words:
            lost.add(flag["variable"])
        lost |= {f"{name} {choice}" for choice in flag["choices"] if choice not in words}
    return lost


def test_the_release_declares_the_flags_that_its_docs_name():
    commands = release.declarations()["commands"]
    declared = {name for flags in commands.values() for flag in flags for name in flag["names"]}
    assert set(re.findall(r"--[a-z][a-z0-9-]*", release.page("commands"))) - declared == {"--help"}


def test_every_command_takes_its_flags_with_their_variables_and_choices(local):
    lost = set()
    for command, flags in release.declarations()["commands"].items():
        lost |= lost_names(local, command, flags)
    assert_none_lost(lost)
