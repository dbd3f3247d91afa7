"""The release's public Python names, capture settings and hook names, in today's library."""

import json
import re
import sys

import pytest

from tests.compatibility import release, training
from tests.compatibility.changelog import assert_none_lost

pytestmark = pytest.mark.slow

NO_DEFAULT = "<class 'inspect._empty'>"
TRY_SETTINGS = """
    import contextlib, io, json, sys
    warnings = {}
    for name, values in json.loads(sys.argv[1]).items():
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            for value in values:
                ticktrace.profile(**{"start_profile": False, name: value}).stop()
        warnings[name] = printed.getvalue()
    print(json.dumps(warnings))
    """
# The names are checked when a framework is imported, whether or not the hooks fit it.
INSTALL_HOOKS = """
    import sys, types
    from ticktrace import integrations
    sys.modules["torch"] = types.ModuleType("torch")
    integrations.install()
    """


def broken_parameters(old_parameters, new_parameters):
    """The names of those that a call written for the old ones can no longer give, or leave out."""
    broken = []
    for position, parameter in enumerate(old_parameters):
        if parameter["kind"].startswith("POSITIONAL"):
            is_kept = new_parameters[position : position + 1] == [parameter]
        elif parameter["kind"].startswith("VAR_"):
            is_kept = any(new["kind"] == parameter["kind"] for new in new_parameters)
        else:
            is_kept = parameter in new_parameters
        if not is_kept:
            broken.append(parameter["name"])
    for parameter in new_parameters:
        is_required = parameter["default"] == NO_DEFAULT and "VAR_" not in parameter["kind"]
        if is_required and parameter not in old_parameters:
            broken.append(parameter["name"])
    return broken


@pytest.mark.parametrize("writer", ["c", "python"])
def test_every_public_name_has_its_parameters_in_their_places_with_their_defaults(local, writer):
    def describe_api(python):
        command = [python, release.PROGRAMS / "describe_api.py"]
        return json.loads(local.run(command, TICKTRACE_WRITER=writer).stdout)

    old_api = describe_api(release.PYTHON)
    new_api = describe_api(sys.executable)
    calls = release.table(release.page("api"), "Call", "Records")
    documented = {re.match(r"`([\w.]+)", call)[1] for call, _ in calls}
    assert {f"ticktrace.{name}" for name in documented} <= set(old_api)

    lost = old_api.keys() - new_api.keys()
    for name in old_api.keys() & new_api.keys():
        broken = broken_parameters(old_api[name], new_api[name])
        lost |= {f"{name}({parameter})" for parameter in broken}
    assert_none_lost(lost)


@pytest.mark.parametrize("writer", ["c", "python"])
def test_a_program_written_for_the_release_records_the_same_events_today(local, writer):
    variables = {"TICKTRACE_WRITER": writer, "TICKTRACE_SHIPPER": "external"}
    training.train(local, sys.executable, "today", **variables)
    local.command("serve", "--drain")
    training.assert_stored_whole(local, "today")


def test_the_releases_example_runs_today(local):
    local.command("run", "--", sys.executable, release.SOURCE / "examples" / "train.py")
    counts = local.query("SELECT name, count(*) AS n FROM events GROUP BY name")
    in_each_step = dict.fromkeys(("step", "data", "read", "forward", "backward", "loss"), 20)
    flows_and_halves = {"batch": 60}
    expected = in_each_step | flows_and_halves | {"done": 1}
    assert {row["name"]: row["n"] for row in counts} == expected


def test_every_capture_setting_is_taken_with_each_of_its_choices(local):
    settings = release.declarations()["capture_settings"]
    rows = release.table(release.page("captures"), "Setting", "Default")
    assert {name for names, *_ in rows for name in release.code_spans(names)} <= set(settings)

    wrong = {"no_such_setting": [1], "sys_io": ["no such value"]}
    script = local.script(TRY_SETTINGS)

    def refused(values):
        warnings = json.loads(local.run([*script, json.dumps(values)]).stdout)
        return {name for name in warnings if re.search("not a setting|expected", warnings[name])}

    local.environment["TICKTRACE_SHIPPER"] = "external"
    assert refused(wrong) == set(wrong)
    assert_none_lost(refused(settings))


def test_every_hook_can_be_switched_off_by_its_name(local):
    def is_known(hook):
        variables = {"TICKTRACE_HOOKS_OFF": hook, "TICKTRACE_SHIPPER": "external"}
        warnings = local.run(local.script(INSTALL_HOOKS), **variables).stderr
        return "TICKTRACE_HOOKS_OFF" not in warnings

    assert not is_known("no_such_hook")
    hooks = [*release.declarations()["hooks"], "all"]
    if not is_known(",".join(hooks)):
        assert_none_lost(hook for hook in hooks if not is_known(hook))
