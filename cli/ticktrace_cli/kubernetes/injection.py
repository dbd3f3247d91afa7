"""Adds the producer to a manifest's pods. What it has added before, it brings up to date."""

import sys
from dataclasses import dataclass
from typing import Any

from ticktrace_cli import console
from ticktrace_cli.kubernetes import (
    connection,
    containers,
    hazards,
    remote_ranks,
    volume,
    workloads,
)
from ticktrace_cli.kubernetes.containers import Sidecar, variable
from ticktrace_cli.kubernetes.kinds import KINDS
from ticktrace_cli.kubernetes.manifests import Manifest, Node, plain, quoted
from ticktrace_cli.kubernetes.workloads import Pod
from ticktrace_schemas.errors import BadInput

_LABEL = "ticktrace/injected"
_JOB = "ticktrace/job"
_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
_HOOK = f"{volume.MOUNT}/{volume.HOOK}"
# A variable in the manifest would hide the image's own PYTHONPATH. A shell can add to it.
_WRAPPER = [
    "/bin/sh",
    "-c",
    f'export PYTHONPATH="{_HOOK}${{PYTHONPATH:+:$PYTHONPATH}}"; exec "$@"',
    "sh",
]


@dataclass(frozen=True)
class Injection:
    """The flags of `inject`, and what they do to a manifest."""

    sidecar: Sidecar
    job: str | None
    trainers: list[str]
    pythonpath: str | None

    def apply_to_file(self, file: str) -> str:
        """The text of this manifest, or with "-" of standard input's, with the producer added."""
        name = "standard input" if file == "-" else file
        try:
            with sys.stdin.buffer if file == "-" else open(file, "rb") as source:
                manifest = Manifest.read(source, name)
        except OSError as error:
            raise BadInput(f"{name}: {error.strerror}") from None
        self._apply(manifest, name)
        return manifest.text()

    def _apply(self, manifest: Manifest, file: str) -> None:
        objects = [each for doc in manifest.documents for each in workloads.objects(doc, file)]
        by_workload = [pods for pods in map(workloads.pods, objects) if pods]
        references = list(filter(None, map(workloads.reference, objects)))
        if references and not by_workload:
            raise BadInput(references[0].advice)
        if not by_workload:
            *kinds, last = dict.fromkeys(kind for _, kind in KINDS)
            raise BadInput(f"{file}: it has no {', '.join(kinds)} or {last}")
        names = [pods[0].workload.peek("metadata").value.get("name") for pods in by_workload]
        for reference in references:
            if reference.name not in names:
                console.say(f"warning: {reference.advice}")
        traced = {name for pods in by_workload for name in self._inject_workload(pods)}
        unknown = [name for name in self.trainers if name not in traced]
        if unknown:
            raise BadInput(f"{file}: no pod has a container named {unknown[0]!r}")

    def _inject_workload(self, pods: list[Pod]) -> list[str]:
        """Returns the names of the containers that it has made traced."""
        by_pod = [(pod, self._trainers(pod)) for pod in pods]
        traced = [name for _, trainers in by_pod for name in trainers]
        if traced:
            left_out = [pod for pod, trainers in by_pod if not trainers]
            hazards.check_workload(pods[0].kind, pods[0].workload, left_out, self.job)
        for pod, trainers in by_pod:
            if trainers:
                self._inject(pod, trainers)
        return traced

    def _inject(self, pod: Pod, chosen: list[str]) -> None:
        spec = pod.template.open("spec")
        names = _container_names(pod)
        hazards.check(pod, spec, self.sidecar)
        pod.template.open("metadata").open("labels").value[_LABEL] = quoted("true")
        job_field = self._job_field(pod)
        all_containers = spec.open("containers", list)
        trainers = [all_containers.open(names.index(name)) for name in chosen]
        for trainer in trainers:
            self._add_hook(trainer, pod.kind.replaces_command(pod.workload))
            self._add_variables(trainer, job_field, pod.kind.launch_field)
            trainer.put("volumeMounts", containers.mount())
        init_container = self.sidecar.init_container(spec)
        if pod.kind.has_remote_ranks(pod.workload):
            _add_for_remote_ranks(all_containers, trainers, init_container)
        spec.put("initContainers", init_container)
        spec.put("initContainers", self.sidecar.shipper(spec))
        unused = [f"{containers.SHARED_VOLUME}-{use}" for use in connection.USES]
        for each in self.sidecar.volumes():
            spec.put("volumes", each)
            unused = [name for name in unused if name != each["name"]]
        spec.remove("volumes", unused)
        if self.sidecar.pull_secret:
            spec.put("imagePullSecrets", {"name": quoted(self.sidecar.pull_secret)})

    def _trainers(self, pod: Pod) -> list[str]:
        """The names of a pod's containers that train: the given ones, or else the likeliest."""
        names = _container_names(pod)
        if self.trainers:
            return [name for name in names if name in self.trainers]
        main = pod.kind.trainer
        if callable(main):
            main = main(pod.workload, pod.member)
        if isinstance(main, int):
            return [names[main]]
        annotated = pod.template.peek("metadata", "annotations").value.get(_DEFAULT_CONTAINER)
        return [next(name for name in (main, annotated, *names) if name in names)]

    def _job_field(self, pod: Pod) -> str:
        """The field of the pod that has the job's name. If none has, it adds an annotation."""
        named = pod.template.peek("metadata", "annotations").value.get(_JOB)
        is_labelled = not pod.workload.peek("spec").value.get("manualSelector")
        if not (self.job or named) and pod.kind.job_field and is_labelled:
            return pod.kind.job_field
        name = self.job or named or pod.workload.peek("metadata").value.get("name")
        if not name:
            raise BadInput(f"{pod.template.place} is of a workload with no name; give --job")
        pod.template.open("metadata").open("annotations").value[_JOB] = quoted(str(name))
        return f"metadata.annotations['{_JOB}']"

    def _add_variables(self, trainer: Node, job_field: str, launch_field: str | None) -> None:
        """Sets the library's variables. The manifest's own names stay, unless --job gives one."""
        known = _variables(trainer)
        fields = {"JOB": job_field, "HOST": "spec.nodeName", "POD": "metadata.name"}
        if launch_field:
            fields["LAUNCH"] = launch_field
        for short, field in fields.items():
            name = f"TICKTRACE_{short}"
            if name not in known or (short == "JOB" and self.job):
                trainer.put("env", {"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}})
        trainer.put("env", variable("TICKTRACE_RING_DIR", f"{volume.MOUNT}/{volume.RINGS}"))
        trainer.put("env", variable("TICKTRACE_SHIPPER", "external"))

    def _add_hook(self, trainer: Node, is_command_replaced: bool) -> None:
        """Puts the hook folder on PYTHONPATH, before whatever the container has there."""
        command = trainer.get("command", list)
        in_manifest = _variables(trainer).get("PYTHONPATH")
        if command[: len(_WRAPPER)] == _WRAPPER:
            return
        if in_manifest and "valueFrom" not in in_manifest.value:
            paths = str(in_manifest.value.get("value") or "")
            if self.pythonpath is not None and paths == _HOOK:
                paths = self.pythonpath
        elif self.pythonpath is not None and not in_manifest:
            paths = self.pythonpath
        elif command and not is_command_replaced:
            hazards.check_shell(trainer)
            trainer.value["command"] = [*_WRAPPER, *command]
            return
        elif in_manifest:
            fix = "give it a `value`" if is_command_replaced else "give the container its `command`"
            raise BadInput(f"{in_manifest.place} has a valueFrom; {fix}")
        else:
            paths = ""
            cause = "gets its command later" if is_command_replaced else "has no command"
            console.say(
                f"warning: {trainer.place} {cause}, so PYTHONPATH is set, which hides one"
                " from the image or envFrom; if there is one, give it as --pythonpath"
            )
        if _HOOK not in paths.split(":"):
            paths = f"{_HOOK}:{paths}".rstrip(":")
        trainer.put("env", {"name": "PYTHONPATH", "value": quoted(paths)})


def _add_for_remote_ranks(
    all_containers: Node, trainers: list[Node], init_container: dict[str, Any]
) -> None:
    kept = remote_ranks.kept_variables([each.value for each in trainers[0].items("env")])
    init_container["env"] = [plain(entry) for entry in kept]
    init_container["args"].append("--remote-ranks")
    for trainer in trainers:
        for name, value in remote_ranks.OPEN_MPI_VARIABLES.items():
            if name not in _variables(trainer):
                trainer.put("env", {"name": name, "value": quoted(value)})
    # Whichever container has the sshd needs the script, or no rank would start there.
    for index in range(len(all_containers.value)):
        all_containers.open(index).put("volumeMounts", containers.mount())


def _container_names(pod: Pod) -> list[str]:
    spec = pod.template.peek("spec")
    names = [container.get("name", str) for container in spec.items("containers")]
    if not names:
        raise BadInput(f"{spec.place} has no containers")
    return names


def _variables(container: Node) -> dict[Any, Node]:
    return {each.get("name", str): each for each in container.items("env")}
