"""A cluster that is upgraded by degrees: the workers first, and the training hosts later."""

import pytest

from tests.compatibility import release, training

pytestmark = pytest.mark.slow


def test_todays_workers_go_on_from_the_releases_and_store_what_its_shipper_sends(on_kafka):
    on_kafka.environment["TICKTRACE_SHIPPER"] = "external"
    old = release.Release(on_kafka)
    old.command("topics", "create", "--partitions=2")
    training.train(on_kafka, release.PYTHON, "before")
    old.command("ship", "--drain")
    old.command("process", "convert", "--drain")

    on_kafka.command("topics", "create", "--partitions=2")
    training.train(on_kafka, release.PYTHON, "after")
    old.command("ship", "--drain")
    assert not list(on_kafka.rings.glob("*.ring"))
    on_kafka.command("serve", "--drain")
    training.assert_stored_whole(on_kafka, "before")
    training.assert_stored_whole(on_kafka, "after")
