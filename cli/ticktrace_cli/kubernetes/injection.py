"""Adds the producer to a manifest's pods. What it has added before, it brings up to date."""

import sys
from dataclasses import dataclass
from typing import Any

from ticktrace_cli import console
from ticktrace_cli.kubernetes import containers, hazards, volume, workloads
from ticktrace_cli.kubernetes.containers import Sidecar, variable
from ticktrace_cli.kubernetes.manifests import Manifest, Node, quoted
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
        pods = [pod for document in manifest.documents for pod in workloads.pods(document, file)]
        if not pods:
            *kinds, last = (kind for _, kind in workloads.KINDS)
            raise BadInput(f"{file}: it has no {', '.join(kinds)} or {last}")
        traced = {name for pod in pods for name in self._inject(pod)}
        unknown = [name for name in self.trainers if name not in traced]
        if unknown:
            raise BadInput(f"{file}: no pod has a container named {unknown[0]!r}")

    def _inject(self, pod: Pod) -> list[str]:
        """Returns the names of the containers that it has made traced."""
        spec = pod.template.open("spec")
        names = [container.get("name", str) for container in spec.items("containers")]
        if not names:
            raise BadInput(f"{spec.place} has no containers")
        chosen = self._trainers(pod, names)
        if not chosen:
            return []
        hazards.check(pod, spec, self.sidecar)
        pod.template.open("metadata").open("labels").value[_LABEL] = quoted("true")
        job_field = self._job_field(pod)
        for name in chosen:
            trainer = spec.open("containers", list).open(names.index(name))
            self._add_hook(trainer)
            self._add_variables(trainer, job_field, pod.kind.launch_field)
            trainer.put("volumeMounts", containers.mount())
        spec.put("initContainers", self.sidecar.init_container(spec))
        spec.put("initContainers", self.sidecar.shipper(spec))
        unused = [f"{containers.SHARED_VOLUME}-{use}" for use in containers.SECRETS]
        for each in self.sidecar.volumes():
            spec.put("volumes", each)
            unused = [name for name in unused if name != each["name"]]
        spec.remove("volumes", unused)
        if self.sidecar.pull_secret:
            spec.put("imagePullSecrets", {"name": quoted(self.sidecar.pull_secret)})
        return chosen

    def _trainers(self, pod: Pod, names: list[str]) -> list[str]:
        """Those of these containers that train: the named ones, or else the likeliest."""
        if self.trainers:
            return [name for name in names if name in self.trainers]
        annotated = pod.template.peek("metadata", "annotations").value.get(_DEFAULT_CONTAINER)
        return [next(name for name in (pod.kind.trainer, annotated, *names) if name in names)]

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

    def _add_hook(self, trainer: Node) -> None:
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
        elif command:
            hazards.check_shell(trainer)
            trainer.value["command"] = [*_WRAPPER, *command]
            return
        elif in_manifest:
            raise BadInput(f"{in_manifest.place} has a valueFrom; give the container its `command`")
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
