import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.diagnosis.cgroups import CONTROLLERS, ControlGroup
from benchmarks.diagnosis.faults import Fault, draw_case
from benchmarks.diagnosis.machine import prepared_machine
from benchmarks.diagnosis.mechanisms import Mechanism, mechanism_of
from benchmarks.diagnosis.records import Record, folder_of
from benchmarks.diagnosis.runs import run_job
from benchmarks.diagnosis.tracers import Ticktrace
from devtools.broker import TOOLS
from tests.conftest import require

pytestmark = pytest.mark.frameworks


def test_a_job_runs_on_two_hosts_meets_its_fault_and_is_scored_from_its_folder(
    tmp_path, pytestconfig
):
    python = os.environ.get("TICKTRACE_TEST_PYTORCH") or TOOLS / "pytorch" / "bin" / "python"
    require(Path(python).exists(), "pytorch (devtools/install pytorch)")
    own_group = ControlGroup.own()
    require(all(map(own_group.is_writable, CONTROLLERS)), "root, with cgroup v1")
    shape = {"replicas": 2, "ranks_per_replica": 1, "hosts": 2, "ranks_per_container": 1}
    plain = {"workers": 1, "has_table": False, "is_compiled": False}
    job = replace(draw_case(0)[0], parallelism="ddp", steps=20, **shape, **plain)
    fault = Fault("cpu_throttled", (1,), onset=10, aim=0.3, variant=0)
    tracer = Ticktrace()
    folders = [folder_of(tmp_path, tracer.name, job.seed, name) for name in ("healthy", fault.name)]
    for folder in folders:
        folder.mkdir(parents=True)
    quotas = []

    def start_and_look(cluster):
        mechanism.start(cluster)
        quotas.extend(container.read("cpu.cfs_quota_us") for container in cluster.containers)

    with prepared_machine(python, "/var/tmp") as machine:
        twin = run_job(job, Mechanism(), tracer, machine, folders[0])
        mechanism = mechanism_of(job, fault, twin, machine)
        faulty = run_job(job, replace(mechanism, start=start_and_look), tracer, machine, folders[1])

    assert len(twin.step_ends) == len(faulty.step_ends) == 20
    assert [quota > 0 for quota in quotas] == [False, True]
    for member_file in own_group.member_files:
        assert not Path(member_file).with_name(f"diagnosis-{os.getpid()}").exists()

    Record(tracer.name, job, measurement=twin).save(folders[0])
    Record(tracer.name, job, fault, faulty, twin).save(folders[1])
    command = [sys.executable, "-m", "benchmarks.diagnosis", "--score", tmp_path]
    text = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    assert [line.split()[1] for line in text.splitlines() if line.startswith("all ")] == ["1", "1"]
    assert "in no table: 0" in text
