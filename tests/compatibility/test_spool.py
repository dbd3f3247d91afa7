"""Today's shipper on the spool that the release's shipper wrote while the log was away."""

import shutil
import socket

import pytest

from tests.compatibility import release, training
from tests.support.deployment import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def absent_broker():
    """An address that refuses connections, because its socket does not listen."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def test_what_the_release_spooled_in_an_outage_is_stored_whole(local, old, absent_broker):
    training.train(local, release.PYTHON, "spooled")
    shipper = local.start([*release.OLD_TICKTRACE, "ship", "--brokers", absent_broker])
    eventually(lambda: not list(local.rings.glob("*.ring")))
    shipper.kill()
    shipper.wait()
    shutil.rmtree(local.rings)
    assert list(local.spool.glob("*.spool"))

    local.command("serve", "--drain")
    training.assert_stored_whole(local, "spooled")
