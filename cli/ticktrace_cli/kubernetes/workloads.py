"""Where each kind of workload has its pods, and how those learn the job's name."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ticktrace_cli.kubernetes.manifests import Node

_EACH = "*"
_LABEL = "metadata.labels['{}']"


class WorkloadKind(NamedTuple):
    """What `inject` has to know of a kind of Kubernetes object."""

    path: tuple[str, ...]  # to each pod's `metadata` and `spec`
    job_field: str | None  # None: its controller does not tell a pod the name
    trainer: str | None = None  # the container that its controller takes for the trainer
    launch_field: str | None = None  # what its pods share, where a restart gives them new names


KINDS = {
    ("", "Pod"): WorkloadKind((), "metadata.name"),
    ("batch", "Job"): WorkloadKind(
        ("spec", "template"),
        _LABEL.format("batch.kubernetes.io/job-name"),
        launch_field=_LABEL.format("batch.kubernetes.io/controller-uid"),
    ),
    ("apps", "StatefulSet"): WorkloadKind(("spec", "template"), None),
    ("jobset.x-k8s.io", "JobSet"): WorkloadKind(
        ("spec", "replicatedJobs", _EACH, "template", "spec", "template"),
        _LABEL.format("jobset.sigs.k8s.io/jobset-name"),
        launch_field=_LABEL.format("jobset.sigs.k8s.io/jobset-uid"),
    ),
    ("kubeflow.org", "PyTorchJob"): WorkloadKind(
        ("spec", "pytorchReplicaSpecs", _EACH, "template"),
        _LABEL.format("training.kubeflow.org/job-name"),
        "pytorch",
    ),
}


class Pod(NamedTuple):
    """A pod or a pod's template, in the workload that has it."""

    template: Node
    kind: WorkloadKind
    workload: Node


def pods(document: object, file: str) -> Iterator[Pod]:
    """The pods in a document, to be changed. One of an unknown kind has none."""
    if not isinstance(document, dict):
        return
    name = Node(document, f"{file}: ").peek("metadata").value.get("name") or ""
    root = Node(document, f"{file}: {document.get('kind')} {name}".rstrip() + ": ")
    if root.get("kind", str) == "List":
        for item in root.items("items"):
            yield from pods(item.value, file)
    group = root.get("apiVersion", str).rpartition("/")[0]
    kind = KINDS.get((group, root.get("kind", str)))
    if kind:
        yield from (Pod(template, kind, root) for template in _below(root, kind.path))


def _below(node: Node, path: tuple[str, ...]) -> Iterator[Node]:
    if not path:
        yield node
        return
    keys: Iterable[object] = path[:1]
    if path[0] == _EACH:
        keys = range(len(node.value)) if isinstance(node.value, list) else list(node.value)
    for key in keys:
        child = node.open(key, list if key == "replicatedJobs" else dict)
        yield from _below(child, path[1:])
