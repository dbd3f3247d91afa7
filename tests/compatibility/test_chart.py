"""The release's chart values and alert names, in today's chart."""

import json

import pytest
import yaml

from tests.compatibility import release
from tests.compatibility.changelog import assert_none_lost
from tests.support.charts import CHART, ROOT, documents

pytestmark = pytest.mark.slow

OLD_CHART = release.SOURCE / CHART.relative_to(ROOT)


def value_paths(chart):
    """Such as `kafka.tls.caSecret`, for each value that the chart's schema declares."""
    schema = json.loads((chart / "values.schema.json").read_text())

    def paths_below(node, prefix):
        if "$ref" in node:
            name = node["$ref"].removeprefix("#/definitions/")
            yield from paths_below(schema["definitions"][name], prefix)
        for part in node.get("allOf", []):
            yield from paths_below(part, prefix)
        for name, child in node.get("properties", {}).items():
            yield f"{prefix}{name}"
            yield from paths_below(child, f"{prefix}{name}.")

    return set(paths_below(schema, ""))


def alert_names(objects):
    (rules,) = (item for item in objects if item["kind"] == "PrometheusRule")
    groups = rules["spec"]["groups"]
    return {rule["alert"] for group in groups for rule in group["rules"] if "alert" in rule}


@pytest.fixture(scope="module")
def rendered(helm):
    """The objects of the old chart and of today's, for the old values with every part enabled."""
    values = yaml.safe_load((OLD_CHART / "values.yaml").read_text())
    for section in values.values():
        if "enabled" in section:
            section["enabled"] = True
    # On a ReadWriteOnce claim there are fewer disruption budgets, as the changelog says.
    values["store"]["claim"]["accessMode"] = "ReadWriteMany"

    def render(chart):
        done = helm.call("template", "ticktrace", chart, values=values)
        assert (done.returncode, done.stderr) == (0, "")
        return documents(done.stdout)

    return render(OLD_CHART), render(CHART)


def test_every_value_of_the_release_is_in_the_schema():
    old_paths = value_paths(OLD_CHART)
    assert {"kafka.tls.caSecret", "pair.tolerations", "trial.grafana.image"} <= old_paths
    assert_none_lost(old_paths - value_paths(CHART))


def test_the_releases_values_make_every_object_that_they_made(rendered):
    old_names, new_names = (
        {f"{item['kind']}/{item['metadata']['name']}" for item in objects} for objects in rendered
    )
    assert_none_lost(old_names - new_names)


def test_every_alert_of_the_release_is_in_the_rules(rendered):
    old_alerts, new_alerts = map(alert_names, rendered)
    assert "TrainingJobHung" in old_alerts
    assert_none_lost(old_alerts - new_alerts)
