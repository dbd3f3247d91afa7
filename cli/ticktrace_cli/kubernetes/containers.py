"""The two containers that `inject` adds. Neither has a probe, which could hold the trainer back."""

import copy
from dataclasses import dataclass
from typing import Any

from ticktrace_cli.kubernetes import connection, volume
from ticktrace_cli.kubernetes.manifests import Node, quoted
from ticktrace_settings.settings import Settings

SHARED_VOLUME = "ticktrace"
SPOOL_VOLUME = "ticktrace-spool"
_SPOOL_PATH = "/var/spool/ticktrace"
_USER = 65532
_OTHER_MEGABYTES = 1000  # on disk beside the spool: its log, and a capture on its way


def variable(name: str, value: str) -> dict[str, Any]:
    """An entry of a container's `env`. Dollars are doubled, or the kubelet would expand them."""
    return {"name": name, "value": quoted(value.replace("$", "$$"))}


def mount(name: str = SHARED_VOLUME, path: str = volume.MOUNT) -> dict[str, Any]:
    """An entry of a container's `volumeMounts`."""
    return {"name": name, "mountPath": path}


@dataclass(frozen=True)
class Sidecar:
    """The flags of `inject` that shape its containers and volumes."""

    image: str
    variables: dict[str, str]
    credentials: dict[str, dict[str, Any]]  # their volumes' sources, by what they are for
    cpu: str
    memory: str
    metrics_port: int | None
    pull_secret: str | None

    def volumes(self) -> list[dict[str, Any]]:
        """The pod's new volumes. The spool has no `sizeLimit`, past which a pod is evicted."""
        return [
            {"name": SHARED_VOLUME, "emptyDir": {"medium": "Memory", "sizeLimit": "512Mi"}},
            {"name": SPOOL_VOLUME, "emptyDir": {}},
            *(
                {"name": f"{SHARED_VOLUME}-{use}", **copy.deepcopy(each)}
                for use, each in self.credentials.items()
            ),
        ]

    def init_container(self, spec: Node) -> dict[str, Any]:
        """The container that copies the library into the shared volume."""
        return self._container(spec, "prepare", ["prepare-pod", volume.MOUNT])

    def shipper(self, spec: Node) -> dict[str, Any]:
        """The container that ships the rings, as a native sidecar."""
        shipper = self._container(spec, "ship", ["ship", "--sidecar"])
        shipper["restartPolicy"] = "Always"
        shipper["volumeMounts"].append(mount(SPOOL_VOLUME, _SPOOL_PATH))
        variables = {"TICKTRACE_RING_DIR": f"{volume.MOUNT}/{volume.RINGS}"}
        variables |= dict.fromkeys(("TICKTRACE_SPOOL_DIR", "TMPDIR"), _SPOOL_PATH)
        for use in self.credentials:
            shipper["volumeMounts"].append(
                mount(f"{SHARED_VOLUME}-{use}", connection.folder(use)) | {"readOnly": True}
            )
        if self.metrics_port:
            shipper["args"] += ["--metrics-host=0.0.0.0", f"--metrics-port={self.metrics_port}"]
            shipper["ports"] = [{"name": "ticktrace", "containerPort": self.metrics_port}]
        shipper["env"] = [variable(*pair) for pair in (variables | self.variables).items()]
        # A pod's disk limit is the sum of its containers': ours adds to one, and never sets one.
        limits = (each.peek("resources", "limits").value for each in spec.items("containers"))
        if any("ephemeral-storage" in each for each in limits):
            spool_megabytes = Settings.of_variables(self.variables).spool_megabytes
            for amounts in shipper["resources"].values():
                amounts["ephemeral-storage"] = f"{spool_megabytes + _OTHER_MEGABYTES:.0f}M"
        return shipper

    def _container(self, spec: Node, name: str, args: list[str]) -> dict[str, Any]:
        """What both share. Requests equal limits, so a Guaranteed pod keeps its pinned CPUs."""
        amounts = {"cpu": quoted(self.cpu), "memory": quoted(self.memory)}
        runs_as_root = spec.peek("securityContext").value.get("runAsUser") == 0
        user = {"runAsUser": _USER} if runs_as_root else {}
        return {
            "name": f"ticktrace-{name}",
            "image": quoted(self.image),
            "args": args,
            "resources": {"requests": dict(amounts), "limits": dict(amounts)},
            "securityContext": {
                "runAsNonRoot": True,
                **user,
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "volumeMounts": [mount()],
        }
