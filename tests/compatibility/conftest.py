import pytest

from tests.compatibility import release
from tests.conftest import require


@pytest.fixture(scope="session", autouse=True)
def _release_is_installed():
    what = "The last release (devtools/install release, in a clone with its whole history)"
    require(release.COMMIT_FILE.exists(), what)


@pytest.fixture
def old(local):
    """The last release, on the folders of `local`. Only the test starts a shipper."""
    local.environment["TICKTRACE_SHIPPER"] = "external"
    return release.Release(local)
