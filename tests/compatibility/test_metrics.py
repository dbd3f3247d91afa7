"""The metrics of the release's docs, as today's `serve` exposes them while a job runs."""

import time
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility import release
from tests.compatibility.changelog import assert_none_lost, has_upgrade_step, is_withdrawn

pytestmark = pytest.mark.slow

WAIT_SECONDS = 30
# It does whatever some metric needs before it has a series.
RANK = """
    import itertools, os, time
    for number in ticktrace.steps(itertools.count()):
        half = ticktrace.flow_end if os.environ["RANK"] == "1" else ticktrace.flow_start
        half(number)
        ticktrace.counter("prefetch queue", 0)
        ticktrace.probe("loss", float("nan"))
        with ticktrace.span("forward"):
            time.sleep(0.02)
        with ticktrace.collective("all_reduce"):
            pass
    """


def documented_metrics():
    """Each one's type and labels, by name."""
    rows = release.table(release.page("metrics"), "Metric", "Type", "Labels")
    return {
        name.strip("`"): (kind, set(labels.replace(",", " ").split()))
        for name, kind, labels, _ in rows
    }


def exposed_metrics(url):
    """As `documented_metrics`, for those that have a series now."""
    with urllib.request.urlopen(f"{url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    metrics = {}
    for family in families:
        for sample in family.samples:
            name = family.name if family.type == "histogram" else sample.name
            metrics[name] = (family.type, set(sample.labels) - {"le"})
    return metrics


def test_every_metric_has_a_series_of_its_type_with_its_labels(local):
    server = local.worker("serve", "--grace-seconds=0", "--window-seconds=1", "--roll-seconds=1")
    script = local.script(RANK)
    for rank in ("0", "1"):
        local.start(script, RANK=rank, WORLD_SIZE="2", TICKTRACE_SHIPPER="external")

    documented = documented_metrics()
    expected_names = {name for name in documented if not is_withdrawn(name)}
    exposed = {}
    deadline = time.monotonic() + WAIT_SECONDS
    while not expected_names <= exposed.keys() and time.monotonic() < deadline:
        time.sleep(0.2)
        exposed |= exposed_metrics(server.url)
    assert_none_lost(documented.keys() - exposed.keys())

    for name in expected_names:
        old_type, old_labels = documented[name]
        new_type, new_labels = exposed[name]
        assert new_type == old_type, name
        assert_none_lost(f"{name}{{{label}}}" for label in old_labels - new_labels)
        # A further label breaks a query that matches on all of them.
        assert new_labels <= old_labels or has_upgrade_step(name), f"{name} has more labels"
