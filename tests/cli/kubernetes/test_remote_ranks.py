"""An MPIJob's launcher and worker, with the real `mpirun`.

Each pod has its volume at the real path, in a mount namespace. In the place of `ssh` and `sshd`,
a script enters the worker's, and drops every variable as they do.
"""

import json
import os
import re
import sys
import venv

import pytest

from tests.conftest import program
from tests.support import operators
from tests.support.deployment import TICKTRACE
from tests.support.kubelet import injected

pytestmark = pytest.mark.slow
IN_POD = """#!/bin/sh
mount -t tmpfs run /run && mkdir /run/ticktrace && mount --bind "$1" /run/ticktrace || exit
shift
exec "$@"
"""
SSH = """#!/bin/sh
while [ "$1" != worker ]; do shift; done
shift
exec unshare --mount {folder}/in-pod {folder}/mpijob-1 \\
    env -i HOME={folder} PATH={path} PYTHONPATH=/of/bashrc sh -c "$*"
"""
RANK = """#!/usr/bin/env python
import json, os, ticktrace
ticktrace.mark("trained")
with open(f"rank-{os.environ['OMPI_COMM_WORLD_RANK']}", "w") as file:
    json.dump(os.environ["PYTHONPATH"].split(":"), file)
"""


def environment(pod, container):
    name = pod["metadata"]["name"]
    fields = {"metadata.name": name, "spec.nodeName": f"node-of-{name}"}
    fields |= {f"metadata.labels['{key}']": text for key, text in pod["metadata"]["labels"].items()}
    variables = {}
    for each in container["env"]:
        field = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
        text = re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], each.get("value", ""))
        variables[each["name"]] = fields[field] if field else text
    return [f"{name}={text}" for name, text in variables.items()]


def run_job(local, unshare, mpirun, launchers_env=()):
    """Rank 0 runs in the launcher's pod and rank 1 in the worker's. Gives the stored events."""
    folder = local.folder
    venv.create(folder / "bare", symlinks=True)
    path = f"{folder}/bare/bin:{os.environ['PATH']}"
    scripts = {"in-pod": IN_POD, "ssh": SSH.format(folder=folder, path=path), "train": RANK}
    for name, text in scripts.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    job = operators.samples()["MPIJob"]
    operators.templates(job)[0]["spec"]["containers"][0] |= {
        "command": mpirun,
        "env": list(launchers_env),
    }
    pods = operators.pods("MPIJob", injected(local, job))

    def run_in(pod, container, command):
        volume = folder / pod["metadata"]["name"]
        volume.mkdir(exist_ok=True)
        variables = f"PATH={path}", f"HOME={folder}", *environment(pod, container)
        alone = [*unshare, "--net", "--mount", sys.executable, "-c", LOOPBACK_UP]
        local.run([*alone, folder / "in-pod", volume, "env", "-i", *variables, *command])

    for pod in pods * 2:  # A pod may start again.
        init_container = pod["spec"]["initContainers"][0]
        run_in(pod, init_container, [*TICKTRACE, *init_container["args"]])
    launcher = pods[0]["spec"]["containers"][0]
    run_in(pods[0], launcher, launcher["command"])
    for pod in pods:
        local.command("serve", "--drain", "--ring-dir", folder / pod["metadata"]["name"] / "rings")
    return local.query("SELECT job, rank, host FROM events WHERE name = 'trained' ORDER BY rank")


LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
os.execv(sys.argv[1], sys.argv[1:])
"""


def open_mpi(local, *flags):
    command = [program("mpirun", "mpi"), "--allow-run-as-root", "--bind-to", "none", *flags]
    command += [
        "--mca",
        "plm_rsh_agent",
        f"{local.folder}/ssh",
        "--mca",
        "oob_tcp_if_include",
        "lo",
    ]
    return [*command, "--host", "localhost,worker", "-n", "2", "train"]


def expected(job):
    return [{"job": job, "rank": n, "host": f"node-of-mpijob-{n}"} for n in (0, 1)]


def test_a_rank_behind_sshd_is_traced_under_the_launchers_job_and_keeps_its_path(local, unshare):
    named = [{"name": "RUN", "value": "it's"}, {"name": "TICKTRACE_JOB", "value": "$(RUN) mine"}]
    assert run_job(local, unshare, open_mpi(local), named) == expected("it's mine")
    paths = json.loads((local.folder / "rank-1").read_text())
    assert paths == ["/run/ticktrace/library/ticktrace/_hook", "/of/bashrc"]


def test_a_rank_that_is_given_the_launchers_variables_keeps_its_own_node(local, unshare):
    passed_on = ["-x", "PYTHONPATH", "-x", "TICKTRACE_HOST", "-x", "TICKTRACE_JOB"]
    assert run_job(local, unshare, open_mpi(local, *passed_on)) == expected("llama")
