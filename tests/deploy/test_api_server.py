"""Against a real kube-apiserver and etcd. No controller runs, so no pod starts."""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from devtools.broker import free_port
from tests.conftest import program
from tests.support import operators
from tests.support.charts import CHART, PRODUCTION, ROOT, documents
from tests.support.deployment import Deployment, eventually
from tests.support.kubelet import injected
from tests.support.operator_definitions import definition, definitions

pytestmark = pytest.mark.slow
CUSTOM = {
    "PodMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "ScaledObject": "keda.sh/v1alpha1",
}
ANY_FIELDS = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


class Cluster:
    def __init__(self, deployment, helm):
        self.deployment, self._helm, folder = deployment, helm, deployment.folder
        client, peer, port = (free_port() for _ in range(3))
        etcd = f"http://127.0.0.1:{client}"
        urls = f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"
        peers = f"--listen-peer-urls=http://127.0.0.1:{peer}"
        deployment.start([program("etcd", "kubernetes"), "--data-dir=etcd", *urls, peers])
        deployment.run(["openssl", "genrsa", "-out", "accounts.key"])
        (folder / "tokens.csv").write_text("test,admin,1,system:masters\n")
        flags = f"""--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
            --secure-port={port} --cert-dir=certificates --endpoint-reconciler-type=none
            --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
            --service-account-issuer=test --token-auth-file=tokens.csv --authorization-mode=RBAC
            --service-cluster-ip-range=10.0.0.0/24 --disable-admission-plugins=ServiceAccount"""
        deployment.start([program("kube-apiserver", "kubernetes"), *flags.split()])
        server = {"server": f"https://127.0.0.1:{port}"}
        server["certificate-authority"] = str(folder / "certificates" / "apiserver.crt")
        parts = {
            "cluster": server,
            "user": {"token": "test"},
            "context": {"cluster": "test", "user": "test", "namespace": "ticktrace"},
        }
        config = {f"{kind}s": [{"name": "test", kind: part}] for kind, part in parts.items()}
        (folder / "config").write_text(json.dumps(config | {"current-context": "test"}))
        self._variables = os.environ | {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}
        eventually(lambda: self.kubectl("get", "--raw=/readyz").returncode == 0, 120)

    def kubectl(self, *arguments, objects=None):
        text = objects and json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        command = [program("kubectl", "kubernetes"), *arguments, *["-f", "-"] * bool(objects)]
        return subprocess.run(
            command, input=text, env=self._variables, capture_output=True, text=True
        )

    def helm(self, *arguments, values=None):
        done = self._helm.call(*arguments, values=values, env=self._variables)
        assert (done.returncode, done.stderr) == (0, "")

    def complaints(self, objects):
        flags = "--dry-run=server", "--warnings-as-errors", "--validate=strict"
        done = self.kubectl("create", *flags, objects=objects)
        assert bool(done.returncode) == bool(done.stderr)
        return done.stderr

    def get(self, kinds):
        found = self.kubectl("get", kinds, "-l=app.kubernetes.io/name=ticktrace", "-o=json")
        return {(o["kind"], o["metadata"]["name"]): o for o in json.loads(found.stdout)["items"]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, helm):
    with closing(Deployment(tmp_path_factory.mktemp("cluster"))) as deployment:
        cluster = Cluster(deployment, helm)
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        metadata = {"name": "ticktrace", "labels": labels}
        objects = [{"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}]
        objects += [definition(*each, ANY_FIELDS) for each in CUSTOM.items()]
        assert cluster.kubectl("create", objects=objects).stderr == ""
        yield cluster


BY_ACCOUNT = {"kafka": {"brokers": "k:1", "sasl": {"mechanism": "OAUTHBEARER", "audience": "k"}}}


@pytest.mark.parametrize(
    "values", [{}, {"networkPolicy": {"enabled": True}}, PRODUCTION, BY_ACCOUNT]
)
def test_the_chart_is_restricted_and_has_no_unknown_field(cluster, helm, values):
    objects = helm.render(values, release="a-release.with-the-longest-name-that-helm-will-permit")
    assert cluster.complaints(list(objects.values())) == ""


def test_injected_workloads_are_restricted_if_their_trainer_is(cluster):
    (job,) = documents((ROOT / "examples" / "job.yaml").read_text())
    spec, labels = job["spec"]["template"]["spec"], {"app": "train"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "train"}, "spec": spec}
    template = {"metadata": {"labels": labels}, "spec": spec | {"restartPolicy": "Always"}}
    members = {"selector": {"matchLabels": labels}, "template": template}
    stateful = pod | {"apiVersion": "apps/v1", "kind": "StatefulSet", "spec": members}
    every = "--ca-secret=a --client-secret=b --sasl-secret=c --sasl-mechanism=PLAIN"
    every += " --sasl-username=me --metrics-port=9464 --env=A=b --job=no"
    for flags in ([], every.split()):
        workloads = [injected(cluster.deployment, each, *flags) for each in (pod, job, stateful)]
        assert cluster.complaints(workloads) == ""
    del workloads[1]["spec"]["template"]["spec"]["initContainers"][1]["securityContext"]
    assert 'would violate PodSecurity "restricted' in cluster.complaints(workloads)


@pytest.fixture(scope="module")
def with_operators(cluster):
    """The cluster, with a stand-in for each operator's definition."""
    core = json.loads(cluster.kubectl("get", "--raw=/openapi/v3/api/v1").stdout)
    objects = definitions(core["components"]["schemas"])
    assert cluster.kubectl("create", objects=objects).stderr == ""
    established = "wait", "--for=condition=Established", "crd", "--all"
    eventually(lambda: cluster.kubectl(*established).returncode == 0)  # It fails on no status.
    return cluster


def is_within(sent, stored):
    """Whether the server has kept all that it was sent. It may add defaults."""
    if isinstance(sent, dict):
        return all(key in stored and is_within(each, stored[key]) for key, each in sent.items())
    if isinstance(sent, list):
        return len(sent) == len(stored) and all(map(is_within, sent, stored))
    return sent == stored


@pytest.mark.parametrize("sample", operators.samples())
def test_an_operators_kind_is_stored_whole_and_its_pods_are_restricted(with_operators, sample):
    cluster = with_operators
    flags = "--ca-secret=a --client-secret=b --sasl-mechanism=OAUTHBEARER --sasl-audience=kafka"
    flags += " --metrics-port=9464 --env=A=b --job=no --pull-secret=c"
    for given in ([], flags.split()):
        sent = injected(cluster.deployment, operators.samples()[sample], *given)
        strictly = "--dry-run=server", "--warnings-as-errors", "--validate=strict", "-o=json"
        done = cluster.kubectl("create", *strictly, objects=[sent])
        assert (done.returncode, done.stderr) == (0, "")
        stored = json.loads(done.stdout)
        assert is_within(sent, stored)
        pods = operators.pods(sample, stored)
        assert cluster.complaints(pods) == ""
        assert injected(cluster.deployment, sent, *given) == sent
    traced = next(each for each in operators.templates(sent) if "initContainers" in each["spec"])
    traced["spec"]["initContainers"][1]["restartPolicee"] = "Always"
    assert re.search(r"unknown field .*restartPolicee", cluster.complaints([sent]))


def test_install_upgrade_and_removal(cluster):
    kinds = "deployments,statefulsets,jobs,services,secrets,configmaps,pvc,pdb,serviceaccounts"
    kinds += ",networkpolicies,podmonitors,prometheusrules,scaledobjects"
    cluster.helm("install", "ticktrace", CHART)
    trial = cluster.get(kinds)
    assert {("StatefulSet", "ticktrace-kafka"), ("Job", "ticktrace-topics-1")} <= trial.keys()

    cluster.helm("upgrade", "ticktrace", CHART, values={"pair": {"replicas": 3}})
    scaled = cluster.get(kinds)
    assert scaled["Deployment", "ticktrace-pair"]["spec"]["replicas"] == 3
    assert scaled["Secret", "ticktrace-web"]["data"] == trial["Secret", "ticktrace-web"]["data"]

    with ThreadPoolExecutor() as pool:
        upgrade = pool.submit(cluster.helm, "upgrade", "ticktrace", CHART, values=PRODUCTION)
        eventually(lambda: ("Job", "ticktrace-topics") in cluster.get("jobs") or upgrade.done())
        assert ("StatefulSet", "ticktrace-kafka") in cluster.get("statefulsets")  # Helm waits.
        done = [{"type": kind, "status": "True"} for kind in ("SuccessCriteriaMet", "Complete")]
        times = dict.fromkeys(("startTime", "completionTime"), "2026-01-01T00:00:00Z")
        patch = json.dumps({"status": {"succeeded": 1, "conditions": done, **times}})
        flags = "--subresource=status", "--type=merge", f"--patch={patch}"
        assert cluster.kubectl("patch", "job/ticktrace-topics", *flags).stderr == ""
        upgrade.result()
    production = {kind for kind, _ in cluster.get(kinds)}
    assert (CUSTOM.keys() <= production, {"StatefulSet", "Job"} & production) == (True, set())

    cluster.helm("uninstall", "ticktrace")
    assert list(cluster.get(kinds)) == [("PersistentVolumeClaim", "ticktrace-store")]
