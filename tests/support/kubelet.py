"""Runs a pod's containers as processes, with their own commands, arguments and environment.

A pod gets an address on loopback in the place of 0.0.0.0 and of its service's name, and a folder in
the place of each volume. An image is a program of this machine.
"""

import base64
import json
import os
import random
import re
import socket
import urllib.request
import venv
from contextlib import suppress
from itertools import count

from devtools.broker import TOOLS
from tests.support.charts import documents
from tests.support.deployment import TICKTRACE, eventually

NODE = "node-7"


def training_pod(source, **container):
    trainer = {"name": "trainer", "image": "python", "command": ["python", "-c", source]}
    spec = {"containers": [trainer | container]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "train"}, "spec": spec}


def injected(deployment, workload, *flags):
    (path := deployment.folder / "workload.json").write_text(json.dumps(workload))
    return documents(deployment.command("inject", path, *flags).stdout)[0]


class Kubelet:
    def __init__(self, deployment, objects, programs=None):
        """`objects` are the cluster's, and `programs` the entry points of other images."""
        self.deployment, self._numbers = deployment, count(1)
        self.objects = {(o["kind"], o["metadata"]["name"]): o for o in objects}
        self._subnet = "127.{}.{}".format(*random.SystemRandom().sample(range(1, 255), 2))
        self._addresses = {}
        self.tokens = {}  # of service accounts, by audience
        self.variables = {}  # that every container is given
        self.programs = {"ticktrace": TICKTRACE} | (programs or {})
        self.bare = deployment.folder / "bare-python"
        venv.create(self.bare, symlinks=True)

    def address(self, name):
        if name not in self._addresses:
            self._addresses[name] = f"{self._subnet}.{next(self._numbers)}"
        return self._addresses[name]

    def start(self, workload, **image_variables):
        return Pod(self, workload, image_variables)


class Pod:
    def __init__(self, node, workload, image_variables):
        self._node, self._image_variables = node, image_variables
        template = workload["spec"].get("template", workload)
        self.name, self._spec = workload["metadata"]["name"], template["spec"]
        self.address, self._folder = node.address(self.name), node.deployment.folder / self.name
        self._fields = {"metadata.name": f"{self.name}-x1", "spec.nodeName": NODE}
        of_job = {"job-name": self.name, "controller-uid": f"uid-of-{self.name}"}
        of_job = {f"batch.kubernetes.io/{name}": value for name, value in of_job.items()}
        labels = of_job if workload["kind"] == "Job" else {}
        for kind, more in (("labels", labels), ("annotations", {})):
            given = template["metadata"].get(kind, {}) | more
            self._fields |= {f"metadata.{kind}['{key}']": value for key, value in given.items()}
        self._sidecars = []
        for container in self._spec.get("initContainers", ()):
            process = self._start(container)
            if container.get("restartPolicy") == "Always":
                self._sidecars.append(process)
            else:
                assert process.wait() == 0, process.log.read_text()
        (self._container,) = self._spec["containers"]
        self.process = self._start(self._container)

    def wait_until_ready(self):
        probes = (
            self._container.get(f"{kind}Probe") for kind in ("startup", "liveness", "readiness")
        )
        for probe in filter(None, probes):
            eventually(lambda: self._passes(probe), 120)  # noqa: B023
        return self

    def finish(self):
        """The container's exit code, once its sidecars have been stopped as a kubelet does it."""
        code = self.process.wait(120)
        for sidecar in self._sidecars:
            eventually(lambda: _handles_sigterm(sidecar))  # noqa: B023
            sidecar.terminate()
            assert sidecar.wait(30) == 0, sidecar.log.read_text()
        return code

    def delete(self):
        self.process.terminate()
        return self.finish()

    def _passes(self, probe):
        assert self.process.poll() is None, self.process.log.read_text()
        how = probe.get("httpGet") or probe["tcpSocket"]
        (port,) = (p["containerPort"] for p in self._container["ports"] if p["name"] == how["port"])
        with suppress(OSError):
            if "path" in how:
                urllib.request.urlopen(f"http://{self.address}:{port}{how['path']}").close()
            else:
                socket.create_connection((self.address, port)).close()
            return True

    def _start(self, container):
        mounts = {m["mountPath"]: m["name"] for m in container.get("volumeMounts", ())}
        places = {path: str(self._volume_folder(name)) for path, name in mounts.items()}
        places |= {"/opt/kafka/libs": f"{TOOLS}/kafka", "0.0.0.0": self.address}
        places |= {"127.0.0.1:9093": f"{self.address}:9093"}
        pattern = rf"(?<!\w)(?:{'|'.join(map(re.escape, places))})|([\w-]+)\.ticktrace\.svc"

        def here(text):
            return re.sub(pattern, lambda m: places.get(m[0]) or self._node.address(m[1]), text)

        for name in mounts.values():
            for file, text in self._files(name).items():
                (self._volume_folder(name) / file).write_text(here(text))
        variables = {}

        def expanded(text):
            known = lambda m: variables.get(m[1], m[0]) if m[1] else "$"  # noqa: E731
            return re.sub(r"\$\$|\$\((\w+)\)", known, here(text))

        for each in container.get("env", ()):
            field = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            variables[each["name"]] = self._fields[field] if field else expanded(each["value"])
        image = container["image"].partition(":")[0]
        words = [*map(expanded, container.get("command", ()))] or self._node.programs[image]
        words = [*words, *map(expanded, container.get("args", ()))]
        of_image = {
            "PATH": f"{self._node.bare}/bin:{os.environ['PATH']}",
            "OPENBLAS_NUM_THREADS": 1,
        }
        of_image |= self._image_variables if image == "python" else {}
        pairs = (
            f"{name}={value}"
            for name, value in (of_image | self._node.variables | variables).items()
        )
        return self._node.deployment.start(["env", "-i", *pairs, *words])

    def _volume(self, name):
        return next((v for v in self._spec["volumes"] if v["name"] == name), {})

    def _volume_folder(self, name):
        claim = self._volume(name).get("persistentVolumeClaim")
        folder = self._node.deployment.store.parent if claim else self._folder / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _files(self, name):
        volume, objects = self._volume(name), self._node.objects
        if "configMap" in volume:
            return objects["ConfigMap", volume["configMap"]["name"]]["data"]
        if "projected" in volume:
            (source,) = volume["projected"]["sources"]
            token = source["serviceAccountToken"]
            return {token["path"]: self._node.tokens[token["audience"]]}
        if "secret" in volume:
            secret = objects["Secret", volume["secret"]["secretName"]]
            decoded = {k: base64.b64decode(v).decode() for k, v in secret.get("data", {}).items()}
            return decoded | secret.get("stringData", {})
        return {}


def _handles_sigterm(process):
    """Until then the signal would do nothing to a container's first process."""
    with open(f"/proc/{process.pid}/status") as status:
        return int(re.search(r"SigCgt:\s*(\w+)", status.read())[1], 16) >> 14 & 1
