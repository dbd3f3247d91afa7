"""Traces the ranks that one pod starts in another, as `mpirun` does through `sshd`.

Such a rank has none of its container's variables. With Open MPI it has no PYTHONPATH either, and
with MPICH, Intel MPI or Horovod it has the launcher's, which name another node and pod. So each
pod keeps its own in its volume, where the hook sets them, and Open MPI starts ranks by a script.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from ticktrace_cli.kubernetes import volume

_STARTER = "start-rank"
# Open MPI puts this before each rank's command, by the first name up to 4 and the second from 5.
# Its way to pass variables on, `mca_base_env_list`, ends any `mpirun` that has a `-x`.
OPEN_MPI_VARIABLES = {
    "OMPI_MCA_orte_fork_agent": f"{volume.MOUNT}/{_STARTER}",
    "PRTE_MCA_odls_base_exec_agent": f"{volume.MOUNT}/{_STARTER}",
    # It passes on what begins with OMPI_. So a name that only the launcher was given holds for all.
    "OMPI_TICKTRACE_JOB": "$(TICKTRACE_JOB)",
}
_OF_THE_POD = ("TICKTRACE_HOST", "TICKTRACE_POD")
_OF_THE_JOB = ("TICKTRACE_JOB", "TICKTRACE_LAUNCH", "TICKTRACE_RING_DIR", "TICKTRACE_SHIPPER")

_STARTER_TEXT = """\
#!/bin/sh
hook="${{0%/*}}/{hook}"
case ":$PYTHONPATH:" in
    *":$hook:"*) ;;
    *) export PYTHONPATH="$hook${{PYTHONPATH:+:$PYTHONPATH}}" ;;
esac
[ -z "$OMPI_TICKTRACE_JOB" ] || export TICKTRACE_JOB="${{TICKTRACE_JOB:-$OMPI_TICKTRACE_JOB}}"
# Open MPI also looks for a program in the working folder.
command -v "$1" >/dev/null || [ ! -e "$1" ] || set -- "./$@"
exec "$@"
"""
_HOOKS_FIRST_LINES = """\
import os
os.environ.update({of_the_pod!a})
os.environ.update({{name: os.environ.get(name, text) for name, text in {of_the_job!a}.items()}})
"""


def kept_variables(env: list[Mapping[str, object]]) -> list[Mapping[str, object]]:
    """The entries of a trainer's `env` that `prepare` keeps, and those that they refer to."""
    wanted = {*_OF_THE_POD, *_OF_THE_JOB}
    for entry in reversed(env):
        if entry.get("name") in wanted:
            wanted.update(re.findall(r"\$\(([^)]+)\)", str(entry.get("value"))))
    return [entry for entry in env if entry.get("name") in wanted]


def prepare(folder: Path, variables: Mapping[str, str]) -> None:
    """Writes the script into a volume that has the library, and these variables into its hook."""
    starter = folder / _STARTER
    if starter.exists():  # The pod has started again.
        return
    first_lines = _HOOKS_FIRST_LINES.format(
        of_the_pod={name: variables[name] for name in _OF_THE_POD if name in variables},
        of_the_job={name: variables[name] for name in _OF_THE_JOB if name in variables},
    )
    hook = folder / volume.HOOK / "sitecustomize.py"
    hook.write_bytes(first_lines.encode() + hook.read_bytes())
    starter.write_text(_STARTER_TEXT.format(hook=volume.HOOK))
    starter.chmod(0o755)
