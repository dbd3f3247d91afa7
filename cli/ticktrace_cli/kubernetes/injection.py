"""Adds the producer to a manifest's pods. What it has added before, it brings up to date."""

from dataclasses import dataclass
from typing import Any

from ticktrace_cli import console
from ticktrace_cli.kubernetes import containers, hazards, volume, workloads
from ticktrace_cli.kubernetes.containers import Sidecar, variable
from ticktrace_cli.kubernetes.manifests import Manifest, Node, quoted
from ticktrace_cli.kubernetes.workloads import Pod
from ticktrace_schemas.errors import BadInput

_LABEL, _JOB = "ticktrace/injected", "ticktrace/job"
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
    sidecar: Sidecar
    job: str | None
    trainers: list[str]
    pythonpath: str | None

    def apply(self, manifest: Manifest, file: str) -> None:
        pods = [pod for document in manifest.documents for pod in workloads.pods(document, file)]
        if not pods:
            *kinds, last = (kind for _, kind in workloads.KINDS)
            raise BadInput(f"{file}: it has no {', '.join(kinds)} or {last}")
        traced = {name for pod in pods for name in self._inject(pod)}
        if unknown := [name for name in self.trainers if name not in traced]:
            raise BadInput(f"{file}: no pod has a container named {unknown[0]!r}")

    def _inject(self, pod: Pod) -> list[str]:
        spec = pod.template.open("spec")
        if not (names := [each.get("name", str) for each in spec.items("containers")]):
            raise BadInput(f"{spec.place} has no containers")
        if not (chosen := [name for name in names if name in self._trainers(pod, names)]):
            return []
        hazards.check(pod, spec, self.sidecar)
        pod.template.open("metadata").open("labels").value[_LABEL] = quoted("true")
        job_field = self._job_field(pod)
        for name in chosen:
            trainer = spec.open("containers", list).open(names.index(name))
            self._add_hook(trainer)
            self._add_variables(trainer, job_field, pod.kind.launch_field)
            trainer.put("volumeMounts", containers.mount())
        spec.put("initContainers", self.sidecar.preparer(spec))
        spec.put("initContainers", self.sidecar.shipper(spec))
        unused = [f"{containers.SHARED}-{use}" for use in containers.SECRETS]
        for each in self.sidecar.volumes():
            spec.put("volumes", each)
            unused = [name for name in unused if name != each["name"]]
        spec.remove("volumes", unused)
        if self.sidecar.pull_secret:
            spec.put("imagePullSecrets", {"name": quoted(self.sidecar.pull_secret)})
        return chosen

    def _trainers(self, pod: Pod, names: list[str]) -> list[str]:
        annotated = pod.template.peek("metadata", "annotations").value.get(_DEFAULT_CONTAINER)
        return self.trainers or [n for n in (pod.kind.trainer, annotated, *names) if n in names][:1]

    def _job_field(self, pod: Pod) -> str:
        named = pod.template.peek("metadata", "annotations").value.get(_JOB)
        is_labelled = not pod.workload.peek("spec").value.get("manualSelector")
        if not (self.job or named) and pod.kind.job_field and is_labelled:
            return pod.kind.job_field
        if not (name := self.job or named or pod.workload.peek("metadata").value.get("name")):
            raise BadInput(f"{pod.template.place} is of a workload with no name; give --job")
        pod.template.open("metadata").open("annotations").value[_JOB] = quoted(str(name))
        return f"metadata.annotations['{_JOB}']"

    def _add_variables(self, trainer: Node, job_field: str, launch_field: str | None) -> None:
        """A name that the manifest gives is kept, unless --job gives another."""
        known = _variables(trainer)
        fields = {"JOB": job_field, "HOST": "spec.nodeName", "POD": "metadata.name"}
        if launch_field:
            fields["LAUNCH"] = launch_field
        for short, field in fields.items():
            if (name := f"TICKTRACE_{short}") not in known or (short == "JOB" and self.job):
                trainer.put("env", {"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}})
        trainer.put("env", variable("TICKTRACE_RING_DIR", f"{volume.MOUNT}/{volume.RINGS}"))
        trainer.put("env", variable("TICKTRACE_SHIPPER", "external"))

    def _add_hook(self, trainer: Node) -> None:
        command, given = trainer.get("command", list), _variables(trainer).get("PYTHONPATH")
        if command[: len(_WRAPPER)] == _WRAPPER:
            return
        if given and "valueFrom" not in given.value:
            paths = str(given.value.get("value") or "")
            if self.pythonpath is not None and paths == _HOOK:
                paths = self.pythonpath
        elif self.pythonpath is not None and not given:
            paths = self.pythonpath
        elif command:
            hazards.check_shell(trainer)
            trainer.value["command"] = [*_WRAPPER, *command]
            return
        elif given:
            raise BadInput(f"{given.place} has a valueFrom; give the container its `command`")
        else:
            paths = ""
            console.say(
                f"warning: {trainer.place} has no command, so PYTHONPATH is set, which hides one"
                " from the image or envFrom; if there is one, give it as --pythonpath"
            )
        if _HOOK not in paths.split(":"):
            paths = f"{_HOOK}:{paths}".rstrip(":")
        trainer.put("env", {"name": "PYTHONPATH", "value": quoted(paths)})


def _variables(container: Node) -> dict[Any, Node]:
    return {each.get("name", str): each for each in container.items("env")}
