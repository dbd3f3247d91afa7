"""The kinds of workload that `inject` knows, and what each one's controller does with its pods."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ticktrace_cli.kubernetes.manifests import Node

_LABEL = "metadata.labels['{}']"
_JOBSET_PODS = "spec.replicatedJobs[].template.spec.template"
_JOBSET_NAME = _LABEL.format("jobset.sigs.k8s.io/jobset-name")
_JOBSET_UID = _LABEL.format("jobset.sigs.k8s.io/jobset-uid")
_KUBEFLOW_NAME = _LABEL.format("training.kubeflow.org/job-name")
_RAY_PODS = ("headGroupSpec?.template", "workerGroupSpecs[].template")
_RAY_CLUSTER = _LABEL.format("ray.io/cluster")
_RUNTIME_STEP = "trainer.kubeflow.org/trainjob-ancestor-step"


def _always(node: Node) -> bool:
    return True


def _never(node: Node) -> bool:
    return False


class WorkloadKind(NamedTuple):
    """What `inject` has to know of a kind of Kubernetes object.

    A path leads to a pod's `metadata` and `spec`. In it, `key?` may be missing, and `key[]` and
    `key{}` are each member of a list and of a mapping.
    """

    paths: tuple[str, ...]
    job_field: str | None  # None: its controller does not tell a pod the name
    launch_field: str | None = None  # what its pods share, where a restart gives them new names
    # The controller's main container: its name, its index, or its name by workload and member.
    trainer: str | int | Callable[[Node, Node], str | None] | None = None
    is_shared: bool = False  # whether it is a template for many jobs
    trains: Callable[[Node], bool] = _always  # of a member
    replaces_command: Callable[[Node], bool] = _never  # of the workload: the trainer's, that is
    has_remote_ranks: Callable[[Node], bool] = _never  # of the workload: one pod starts another's


def _is_runtimes_trainer(job: Node) -> bool:
    """The other jobs of a runtime fetch data and models. With MPI, `node` is the workers."""
    step = job.peek("template", "metadata", "labels").value.get(_RUNTIME_STEP)
    return bool(step == "trainer" or job.value.get("name") == "node")


def _volcanos_ray_container(job: Node, task: Node) -> str | None:
    """Where the plugin `ray` starts Ray. Its flags can rename each role's task and container."""
    plugins = job.peek("spec", "plugins")
    if "ray" not in plugins.value:
        return None
    arguments = " ".join(map(str, plugins.get("ray", list)))
    flags = dict(re.findall(r"--?(\w+)[= ](\S+)", arguments))
    containers = {
        flags.get(role, role): flags.get(f"{role}Container", role) for role in ("head", "worker")
    }
    return containers.get(task.get("name", str))


def _has_any(section: str, *keys: str) -> Callable[[Node], bool]:
    return lambda workload: any(key in workload.peek("spec", section).value for key in keys)


# A TrainJob becomes a JobSet of the same name, with the TrainJob's `command` if it has one.
_RUNTIME = WorkloadKind(
    (f"spec.template.{_JOBSET_PODS}",),
    _JOBSET_NAME,
    _JOBSET_UID,
    trainer="node",
    is_shared=True,
    trains=_is_runtimes_trainer,
    replaces_command=_always,
    has_remote_ranks=_has_any("mlPolicy", "mpi", "flux"),
)

KINDS = {
    ("", "Pod"): WorkloadKind(("",), "metadata.name"),
    ("batch", "Job"): WorkloadKind(
        ("spec.template",),
        _LABEL.format("batch.kubernetes.io/job-name"),
        _LABEL.format("batch.kubernetes.io/controller-uid"),
    ),
    ("apps", "StatefulSet"): WorkloadKind(("spec.template",), None),
    ("apps", "Deployment"): WorkloadKind(("spec.template",), None),
    ("jobset.x-k8s.io", "JobSet"): WorkloadKind((_JOBSET_PODS,), _JOBSET_NAME, _JOBSET_UID),
    ("kubeflow.org", "PyTorchJob"): WorkloadKind(
        ("spec.pytorchReplicaSpecs{}.template",), _KUBEFLOW_NAME, trainer="pytorch"
    ),
    ("kubeflow.org", "MPIJob"): WorkloadKind(
        ("spec.mpiReplicaSpecs{}.template",), _KUBEFLOW_NAME, trainer=0, has_remote_ranks=_always
    ),
    ("trainer.kubeflow.org", "TrainingRuntime"): _RUNTIME,
    ("trainer.kubeflow.org", "ClusterTrainingRuntime"): _RUNTIME,
    # Each group is a launch. Its key stays when the group is made anew under the same name.
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"): WorkloadKind(
        ("spec.leaderWorkerTemplate.leaderTemplate?", "spec.leaderWorkerTemplate.workerTemplate"),
        _LABEL.format("leaderworkerset.sigs.k8s.io/name"),
        _LABEL.format("leaderworkerset.sigs.k8s.io/group-key"),
    ),
    # KubeRay joins the words of a `command` by spaces, and puts `ray start` after them.
    ("ray.io", "RayCluster"): WorkloadKind(
        tuple(f"spec.{path}" for path in _RAY_PODS),
        _RAY_CLUSTER,
        trainer=0,
        replaces_command=_always,
    ),
    # Its pods know only their cluster, whose name has a random ending.
    ("ray.io", "RayJob"): WorkloadKind(
        tuple(f"spec.rayClusterSpec?.{path}" for path in _RAY_PODS),
        None,
        _RAY_CLUSTER,
        trainer=0,
        replaces_command=_always,
    ),
    # The pod group is named after the job's name and uid.
    ("batch.volcano.sh", "Job"): WorkloadKind(
        ("spec.tasks[].template",),
        _LABEL.format("volcano.sh/job-name"),
        "metadata.annotations['scheduling.k8s.io/group-name']",
        trainer=_volcanos_ray_container,
        replaces_command=_has_any("plugins", "ray"),
        has_remote_ranks=_has_any("plugins", "mpi", "ssh"),
    ),
}
