"""What in a pod would clash with the additions. What would harm the job is refused."""

import re

from ticktrace_cli import console
from ticktrace_cli.kubernetes.containers import Sidecar
from ticktrace_cli.kubernetes.kinds import WorkloadKind
from ticktrace_cli.kubernetes.manifests import Node
from ticktrace_cli.kubernetes.workloads import Pod
from ticktrace_schemas.errors import BadInput

_TRIALS_BROKER = re.compile(r".*ticktrace.*-kafka\.[^.]+\.svc:9092")
_WHOLE_CPUS = re.compile(r"[1-9][0-9]*(\.0+|000m)?")
_REPLACED_PYTHONPATH = re.compile(r"\bPYTHONPATH\b['\"]?:(?!.*\$\{PYTHONPATH\})")


def check_workload(
    kind: WorkloadKind, workload: Node, left_out: list[Pod], job: str | None
) -> None:
    """Checks what concerns all of a workload's pods. `left_out` are those that are not traced."""
    if left_out and kind.has_remote_ranks(workload):
        raise BadInput(
            f"{left_out[0].template.place} has no container that --container names, and a traced"
            " launcher cannot start ranks in a pod that is not; name one of each pod"
        )
    if job and kind.is_shared:
        console.say(f"warning: {workload.place}with --job, all its TrainJobs are one job")
    if kind.is_shared and workload.peek("metadata").value.get("uid"):  # It is from a cluster.
        console.say(
            f"warning: {workload.place}unless your Trainer keeps snapshots of runtimes, a TrainJob"
            " that began before this change cannot be suspended or resumed after it; if there is"
            " one, running or queued, apply this under another name"
        )
    if _REPLACED_PYTHONPATH.search(workload.peek("spec").get("runtimeEnvYAML", str)):
        console.say(
            f"warning: {workload.place}spec.runtimeEnvYAML replaces PYTHONPATH, so nothing is"
            " traced; end its value with :${PYTHONPATH}"
        )


def check(pod: Pod, spec: Node, sidecar: Sidecar) -> None:
    """Warns of each setting of a pod that the sidecar needs changed."""
    is_pinned = pod.member.value.get("topologyPolicy") not in (None, "", "none")
    if is_pinned and not _WHOLE_CPUS.fullmatch(sidecar.cpu):
        raise BadInput(
            f"{pod.member.place} has a topologyPolicy, with which Volcano takes only whole CPUs;"
            " give --cpu 1"
        )
    if spec.value.get("resources"):
        console.say(
            f"warning: {spec.place}.resources has to leave room for the shipper:"
            f" {sidecar.cpu} of CPU and {sidecar.memory}"
        )
    is_on_host = spec.value.get("hostNetwork") in (True, "yes")
    if is_on_host and spec.value.get("dnsPolicy") not in ("ClusterFirstWithHostNet", "None"):
        console.say(
            f"warning: {spec.place} has hostNetwork, so a Service's name in --brokers is not found;"
            " set dnsPolicy to ClusterFirstWithHostNet"
        )
    if is_on_host and _TRIALS_BROKER.fullmatch(sidecar.variables["TICKTRACE_BROKERS"]):
        console.say(
            f"warning: {spec.place} has hostNetwork, so the trial's broker takes it for its node;"
            " put the nodes' addresses in the chart's networkPolicy.kafkaFrom"
        )
    for rule in pod.workload.peek("spec", "podFailurePolicy").items("rules"):
        codes = rule.peek("onExitCodes").value
        if codes and not codes.get("containerName"):
            console.say(
                f"warning: {rule.place} would also judge the shipper, if the pod's grace period"
                " ends first; give it the trainer's containerName"
            )


def check_shell(trainer: Node) -> None:
    """Refuses a variable that /bin/sh would drop: Debian's passes on only those it could name."""
    fix = "give the image's PYTHONPATH, or '', as --pythonpath"
    for variable in trainer.items("env"):
        name = variable.get("name", str)
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise BadInput(f"{variable.place}: a shell would drop the variable {name!r}; {fix}")
    if trainer.value.get("envFrom"):
        console.say(f"warning: if {trainer.place}.envFrom has a name with . or - in it, {fix}")
