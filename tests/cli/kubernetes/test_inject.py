import json
import socket
import stat

import pytest

from tests.support.charts import documents
from tests.support.deployment import TICKTRACE, eventually
from tests.support.kubelet import injected, training_pod

HOOK = "/run/ticktrace/library/ticktrace/_hook"
WORKLOADS = """\
# A comment stays.
apiVersion: v1
kind: ConfigMap
metadata: {name: untouched}
data: {answer: "no", day: 2026-01-31}
at: 2026-01-31T10:00:00.123456789Z
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: stateful
  labels: &labels
    app: train
spec:
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      hostNetwork: yes
      containers:
        - &trainer
          name: trainer # So does this one.
          image: pytorch
          command: [torchrun, train.py]
          env: &env
            - {name: A, value: b}
        - <<: *trainer
          name: helper
      volumes:
        - name: keys
          secret: {secretName: keys, defaultMode: 0400}
---
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {generateName: set-}
spec:
  replicatedJobs:
    - name: workers
      template: {spec: {template: {spec: {containers: [{name: w, image: i, command: [python]}]}}}}
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: torch}
spec:
  pytorchReplicaSpecs:
    Master:
      template: &pod
        spec:
          containers:
            - {name: proxy, image: i}
            - {name: pytorch, image: i, command: [python]}
    Worker:
      replicas: 3
      template: *pod
"""


def inject(local, text, *flags, code=0):
    (local.folder / "a file.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return local.command("inject", "a file.yaml", *flags, code=code)


def variables(container):
    return {
        each["name"]: each.get("value") or each["valueFrom"]["fieldRef"]["fieldPath"]
        for each in container.get("env", ())
    }


def test_each_kind_gets_the_producer_and_all_else_stays(local):
    text = inject(local, WORKLOADS).stdout
    before, (untouched, stateful, jobs, torch) = documents(WORKLOADS), documents(text)
    templates = [
        stateful["spec"]["template"],
        jobs["spec"]["replicatedJobs"][0]["template"]["spec"]["template"],
        *(role["template"] for role in torch["spec"]["pytorchReplicaSpecs"].values()),
    ]
    found = [
        [
            (c["name"], job)
            for c in t["spec"]["containers"]
            if (job := variables(c).get("TICKTRACE_JOB"))
        ]
        for t in templates
    ]
    assert found == [
        [("trainer", "metadata.annotations['ticktrace/job']")],
        [("w", "metadata.labels['jobset.sigs.k8s.io/jobset-name']")],
        *[[("pytorch", "metadata.labels['training.kubeflow.org/job-name']")]] * 2,
    ]
    launches = [variables(t["spec"]["containers"][0]).get("TICKTRACE_LAUNCH") for t in templates]
    assert launches == [None, "metadata.labels['jobset.sigs.k8s.io/jobset-uid']", None, None]
    for template in templates:
        added = [(c["args"][0], c.get("restartPolicy")) for c in template["spec"]["initContainers"]]
        assert added == [("prepare-pod", None), ("ship", "Always")]
    spec, old = templates[0]["spec"], before[1]["spec"]["template"]["spec"]
    assert "at: 2026-01-31T10:00:00.123456789Z" in text
    assert templates[0]["metadata"]["annotations"] == {"ticktrace/job": "stateful"}
    assert (untouched, stateful["metadata"]) == (before[0], before[1]["metadata"])
    assert stateful["spec"]["selector"] == before[1]["spec"]["selector"]
    assert (spec["containers"][1], spec["volumes"][0]) == (old["containers"][1], old["volumes"][0])
    assert (spec["hostNetwork"], "# A comment stays." in text, "# So does" in text) == (True,) * 3


def test_injecting_twice_changes_nothing_and_other_flags_replace_the_first(local):
    flags = "--ca-secret=ca", "--job=no", "--metrics-port=9464"
    once = inject(local, WORKLOADS, *flags).stdout
    assert inject(local, once, *flags).stdout == once
    again = inject(local, once, "--image=newer", "--job=on").stdout
    assert documents(again) == documents(
        inject(local, WORKLOADS, "--image=newer", "--job=on").stdout
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_like_a_clean_one(local, encoding):
    saved = WORKLOADS.replace("\n", "\r\n").encode(encoding)
    assert inject(local, saved).stdout == inject(local, WORKLOADS).stdout


def test_only_the_shipper_has_the_credentials_and_text_stays_text(local):
    flags = "--sasl-secret=1e3", "--sasl-mechanism=PLAIN", "--sasl-username=$(HOME)", "--job=$(x)'"
    listed = {"apiVersion": "v1", "kind": "List", "items": [training_pod("pass")]}
    (pod,) = json.loads(inject(local, json.dumps(listed, indent="\t"), *flags).stdout)["items"]
    (trainer,), (_, shipper) = pod["spec"]["containers"], pod["spec"]["initContainers"]
    assert [mount["name"] for mount in trainer["volumeMounts"]] == ["ticktrace"]
    assert variables(trainer) == {
        "TICKTRACE_JOB": "metadata.annotations['ticktrace/job']",
        "TICKTRACE_HOST": "spec.nodeName",
        "TICKTRACE_POD": "metadata.name",
        "TICKTRACE_RING_DIR": "/run/ticktrace/rings",
        "TICKTRACE_SHIPPER": "external",
    }
    assert pod["metadata"]["annotations"] == {"ticktrace/job": "$(x)'"}
    assert variables(shipper)["TICKTRACE_SASL_USERNAME"] == "$$(HOME)"
    assert pod["spec"]["volumes"][2]["secret"]["secretName"] == "1e3"


def test_the_trainers_own_pythonpath_is_kept(local):
    def trainer(*flags, **container):
        return injected(local, training_pod("pass", **container), *flags)["spec"]["containers"][0]

    own = trainer(env=[{"name": "PYTHONPATH", "value": "$(HOME)/src"}])
    assert (variables(own)["PYTHONPATH"], own["command"][0]) == (f"{HOOK}:$(HOME)/src", "python")
    assert variables(trainer("--pythonpath=/opt", command=None))["PYTHONPATH"] == f"{HOOK}:/opt"
    unknown = inject(local, json.dumps(training_pod("", command=None)))
    assert "give it as --pythonpath" in unknown.stderr
    wrapped = trainer(command=["/bin/sh", "-c", 'echo "$PYTHONPATH|$0"', "a b"])["command"]
    assert local.run(wrapped, PYTHONPATH="/opt").stdout == f"{HOOK}:/opt|a b\n"
    assert local.run(wrapped, PYTHONPATH="").stdout == f"{HOOK}|a b\n"


def test_the_pod_keeps_its_class_its_disk_limit_and_its_start(local):
    limits = {"cpu": "8", "memory": "8Gi", "ephemeral-storage": "1Gi"}
    limited = training_pod("pass", resources={"limits": limits})
    limited["spec"]["securityContext"] = {"runAsUser": 0}
    for pod, is_limited in ((limited, True), (training_pod("pass"), False)):
        spec = injected(local, pod, "--env=TICKTRACE_SPOOL_MEGABYTES=5000")["spec"]
        for container in spec["initContainers"]:
            assert container["resources"]["requests"] == container["resources"]["limits"]
            assert bool(container["securityContext"].get("runAsUser")) == is_limited
            assert [key for key in container if key.endswith("Probe")] == []
        disk = container["resources"]["limits"].get("ephemeral-storage")
        assert disk == ("6000M" if is_limited else None)


POD = "apiVersion: v1\nkind: Pod\nmetadata: {name: p}\nspec: "


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", [], "a file.yaml: it has no Pod, Job, StatefulSet, Deployment, JobSet"),
        ("a: 1\nb: [\n", [], "a file.yaml: line 3: not YAML or JSON"),
        ("a: 1\na: 2\n", [], 'line 2: not YAML or JSON: found duplicate key "a"'),
        (b"a: \xff\xfe", [], "a file.yaml: it is not text in UTF-8 or UTF-16"),
        ("[" * 5000, [], "a file.yaml: not YAML or JSON"),
        ("#" * (3 << 20), [], "a file.yaml: it has over 2,097,152 bytes"),
        (POD + "{}", [], "a file.yaml: Pod p: spec has no containers"),
        (
            POD + "{containers: [{name: a, env: 5}]}",
            [],
            "spec.containers[0].env is 5, expected a list",
        ),
        (WORKLOADS, ["--container=b"], "no pod has a container named 'b'"),
        (WORKLOADS, ["--sasl-secret=s"], "SASL needs"),
        (WORKLOADS, ["--sasl-mechanism=OAUTHBEARER"], "needs --sasl-token-url, --sasl-audience"),
        (WORKLOADS, ["--sasl-audience=k"], "needs --sasl-mechanism OAUTHBEARER"),
        (WORKLOADS, ["--strimzi-user=u", "--ca-secret=u"], "has the clients' authority"),
        (WORKLOADS, ["--security-protocol=PLAINTEXT", "--ca-secret=a"], "is PLAINTEXT"),
        (WORKLOADS, ["--memory=lots"], "--memory is 'lots'"),
    ],
    ids=range(15),
)
def test_bad_input_is_named_and_nothing_is_printed(local, text, flags, message):
    done = inject(local, text, *flags, code=2)
    assert (message in done.stderr, done.stdout) == (True, ""), done.stderr


def test_a_prepared_volume_serves_any_user_and_may_be_prepared_again(local):
    for _ in range(2):
        local.command("prepare-pod", local.folder / "volume")
    rings, hook = (
        local.folder / "volume/rings",
        local.folder / HOOK.replace("/run/ticktrace", "volume"),
    )
    variables = {"TICKTRACE_RING_DIR": str(rings), "TICKTRACE_SHIPPER": "external"}
    script = local.script("ticktrace.mark('m'); print(ticktrace.__file__)")
    done = local.run(
        [script[0], "-S", "-c", "import sitecustomize, runpy; runpy.run_path('train.py')"],
        PYTHONPATH=str(hook),
        **variables,
    )
    assert (done.stdout, done.stderr) == (f"{hook.parent}/__init__.py\n", "")
    assert {stat.S_IMODE(path.stat().st_mode) for path in rings.iterdir()} == {0o666}
    rings.chmod(0o1777)
    local.run(script, **variables)
    assert {stat.S_IMODE(path.stat().st_mode) for path in rings.iterdir()} == {0o666, 0o660}


def test_what_would_clash_with_the_additions_is_named(local):
    pod = training_pod("pass", envFrom=[{"secretRef": {"name": "s"}}])
    pod["spec"] |= {"hostNetwork": True, "resources": {"limits": {"cpu": "1"}}}
    policy = {"rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [137]}}]}
    spec = {"template": {"spec": pod["spec"]}, "podFailurePolicy": policy, "manualSelector": True}
    done = inject(local, json.dumps(pod | {"apiVersion": "batch/v1", "kind": "Job", "spec": spec}))
    words = "dnsPolicy", "leave room", "containerName", "envFrom"
    assert [word for word in words if word not in done.stderr] == []
    template = json.loads(done.stdout)["spec"]["template"]
    assert template["metadata"]["annotations"] == {"ticktrace/job": "train"}
    dotted = json.dumps(training_pod("pass", env=[{"name": "a.b", "value": "c"}]))
    assert "would drop the variable 'a.b'" in inject(local, dotted, code=2).stderr
    assert "/bin/sh" not in inject(local, dotted, "--pythonpath=").stdout


@pytest.mark.slow
def test_a_sidecar_outlasts_its_faults_and_exits_with_zero(local):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = "--sidecar", f"--metrics-port={taken.getsockname()[1]}"
        portless = local.start([*TICKTRACE, "ship", *flags])
        missing = {"TICKTRACE_BROKERS": "127.0.0.1:1", "TICKTRACE_TLS_CA_FILE": "none.pem"}
        blind = local.start(
            [*TICKTRACE, "ship", "--sidecar"], TICKTRACE_RING_DIR="other", **missing
        )
        eventually(lambda: "cannot listen" in portless.log.read_text())
    local.run(local.script("ticktrace.mark('m')"), TICKTRACE_SHIPPER="external")
    eventually(lambda: not list(local.rings.glob("*.ring")))
    eventually(lambda: "none.pem: No such file" in blind.log.read_text())
    for sidecar in (portless, blind):
        assert sidecar.poll() is None
        sidecar.terminate()
        assert sidecar.wait() == 0
