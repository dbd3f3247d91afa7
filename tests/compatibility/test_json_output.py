"""The keys of `--json`. The release and today's code each print them for the same old store."""

import json
from contextlib import closing

import pytest

from tests.compatibility import release
from tests.compatibility.changelog import assert_none_lost
from tests.support import ascend
from tests.support.deployment import Deployment

pytestmark = pytest.mark.slow

# With a finding, a queue, and a probe that differs between two jobs, so that no list is empty.
SCRIPT = """
    import sys
    for _ in ticktrace.steps(range(3)):
        ticktrace.counter("prefetch queue", 1)
        with ticktrace.span("forward"):
            ticktrace.probe("loss", float(sys.argv[1]))
    """


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with closing(Deployment(tmp_path_factory.mktemp("json"))) as deployment:
        old = release.Release(deployment)
        for job, loss in (("healthy", "1"), ("diverged", "nan")):
            command = [*old.script(SCRIPT), loss]
            deployment.run(command, TICKTRACE_JOB=job, TICKTRACE_SHIPPER="external")
        profile = deployment.folder / "profile"
        profile.mkdir()
        (profile / "device_queue_profiling_0.txt").write_text(ascend.queue([0] * 8 + [1] * 2))
        (profile / "pipeline_profiling_0.json").write_text(ascend.pipeline(9, 2, 9))
        (profile / "minddata_cpu_utilization_0.json").write_text(ascend.cpu(0, 0, 20, 20))
        old.command("import", "--job=minddata", "--parallel=1", profile)
        old.command("serve", "--drain")
        yield deployment


def types_by_path(value, path=""):
    """The JSON type of each value but null, by a path such as `findings[].kind`."""
    types = {}
    if isinstance(value, dict):
        for key, member in value.items():
            member_path = f"{path}.{key}".lstrip(".")
            types |= {member_path: None} | types_by_path(member, member_path)
    elif isinstance(value, list):
        for item in value:
            types |= types_by_path(item, f"{path}[]")
    if value is not None:
        types[path] = float if type(value) is int else type(value)
    return types


@pytest.mark.parametrize(
    ("command", "deep_path"),
    [
        ("report --job=diverged", "findings[].evidence"),
        ("report --job=minddata", "input_pipelines[].operators[].queue_usage"),
        ("jobs", "[].missing"),
        ("compare healthy diverged", "probes.first.name"),
    ],
)
def test_every_key_is_printed_with_a_value_of_its_type(deployment, command, deep_path):
    old_types = types_by_path(release.Release(deployment).json(*command.split()))
    new_types = types_by_path(json.loads(deployment.command(*command.split(), "--json").stdout))
    assert deep_path in old_types
    assert_none_lost(
        path
        for path, old_type in old_types.items()
        if path not in new_types or old_type not in (None, new_types[path])
    )
