"""Finds the workloads in a manifest's documents, and the pods in those."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ticktrace_cli.kubernetes.kinds import KINDS, WorkloadKind
from ticktrace_cli.kubernetes.manifests import Node


class Pod(NamedTuple):
    """A pod or a pod's template, in the workload that has it."""

    template: Node
    kind: WorkloadKind
    workload: Node
    member: Node  # the task, role or group that has the template; without those, the workload


class Reference(NamedTuple):
    """The object that has the pods of a job that has none of its own."""

    name: str
    advice: str


def objects(document: object, file: str) -> Iterator[Node]:
    """The object that a document is, or those that it lists."""
    if not isinstance(document, dict):
        return
    name = Node(document, f"{file}: ").peek("metadata").value.get("name") or ""
    root = Node(document, f"{file}: {document.get('kind')} {name}".rstrip() + ": ")
    if root.get("kind", str) == "List":
        for item in root.items("items"):
            yield from objects(item.value, file)
    else:
        yield root


def pods(workload: Node) -> list[Pod]:
    """The pods of an object that train, to be changed. One of an unknown kind has none."""
    kind = KINDS.get(_group_and_kind(workload))
    if not kind:
        return []
    return [
        Pod(template, kind, workload, member)
        for path in kind.paths
        for template, member in _below(workload, re.findall(r"(\w+)([^.]*)", path), workload)
        if kind.trains(member)
    ]


def reference(job: Node) -> Reference | None:
    """Where the pods of a TrainJob are, or of a RayJob on a cluster that exists already."""
    kind = _group_and_kind(job)
    if kind == ("trainer.kubeflow.org", "TrainJob"):
        runtime = job.peek("spec", "runtimeRef")
        name = runtime.get("name", str)
        runtime_kind = runtime.get("kind", str) or "ClusterTrainingRuntime"
        cause = "it cannot add a container, so the sidecar goes into its runtime"
        return Reference(name, f"{job.place}{cause}: {_command(runtime_kind, name)}")
    if kind == ("ray.io", "RayJob") and job.peek("spec", "clusterSelector").value:
        name = job.peek("spec", "clusterSelector").get("ray.io/cluster", str)
        cause = "it has a clusterSelector, so the sidecar goes into that cluster"
        return Reference(name, f"{job.place}{cause}: {_command('RayCluster', name)}")
    return None


def _command(kind: str, name: str) -> str:
    return f"kubectl get {kind} {name or 'NAME'} -o yaml | ticktrace inject - | kubectl apply -f -"


def _group_and_kind(workload: Node) -> tuple[str, str]:
    return workload.get("apiVersion", str).rpartition("/")[0], workload.get("kind", str)


def _below(node: Node, path: list[tuple[str, str]], member: Node) -> Iterator[tuple[Node, Node]]:
    """Each node at the end of a path of keys and their marks, and the last member on the way."""
    if not path:
        yield node, member
        return
    (key, mark), *rest = path
    if mark and node.value.get(key) is None:
        return
    child = node.open(key, list if mark == "[]" else dict)
    if mark in ("", "?"):
        yield from _below(child, rest, member)
        return
    for index in range(len(child.value)) if mark == "[]" else list(child.value):
        each = child.open(index)
        yield from _below(each, rest, each)
