import os
import uuid
from contextlib import closing

import pytest

from tests.conftest import require
from tests.launchers.cluster import SLURM, Cluster
from tests.launchers.project import Project


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    require((SLURM / "installed").exists(), "Slurm (devtools/install slurm)")
    require(os.geteuid() == 0 and os.path.exists("/dev/fuse"), "root, or FUSE,")
    with closing(Cluster(tmp_path_factory.mktemp("slurm"))) as running:
        yield running


@pytest.fixture
def project(cluster):
    yield Project(cluster, uuid.uuid4().hex[:8])
    cluster.shell("scancel --user root")
