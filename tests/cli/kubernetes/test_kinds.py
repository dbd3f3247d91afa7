import json
import re

import pytest
import yaml

from tests.support import operators
from tests.support.charts import documents
from tests.support.kubelet import injected
from tests.support.operators import samples, templates, workload

HOOK = "/run/ticktrace/library/ticktrace/_hook"
TRAIN_JOB = workload("trainer.kubeflow.org/v1alpha1", "TrainJob", runtimeRef={"name": "llama"})


def inject(local, objects, *flags, code=0):
    text = objects if isinstance(objects, str) else yaml.safe_dump_all(objects, sort_keys=False)
    (local.folder / "in.yaml").write_text(text)
    return local.command("inject", "in.yaml", *flags, code=code)


def environment(pod, container):
    """A field that the pod lacks is a KeyError."""
    variables = {}
    for each in container.get("env", ()):
        field = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", "")
        keyed = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", field)
        variables[each["name"]] = (
            pod["metadata"][keyed[1]][keyed[2]] if keyed else each.get("value")
        )
    return variables


@pytest.mark.parametrize(
    ("sample", "trainers", "job", "launch"),
    [
        ("Deployment", ["main"], "llama", None),
        ("ClusterTrainingRuntime", ["node"], "a-job", "uid"),
        ("TrainingRuntime", ["node", "node"], "a-job", "uid"),
        ("MPIJob", ["launcher", "worker"], "llama", None),
        ("LeaderWorkerSet", ["main", "main"], "llama", "group-0"),
        ("RayCluster", ["head", "worker"], "llama", None),
        ("RayJob", ["head", "worker"], "llama", "llama-x7k2p"),
        ("Volcano", ["main", "main"], "llama", "llama-uid"),
    ],
)
def test_the_pods_that_train_learn_their_job_and_launch(local, sample, trainers, job, launch):
    before = samples()[sample]
    after = injected(local, before)
    found = []
    for old, pod in zip(templates(before), operators.pods(sample, after), strict=True):
        if pod["spec"]["containers"] != old["spec"]["containers"]:
            (trainer,) = pod["spec"]["containers"]
            variables = environment(pod, trainer)
            names = variables["TICKTRACE_JOB"], variables.get("TICKTRACE_LAUNCH")
            found.append((trainer["name"], *names))
    assert found == [(name, job, launch) for name in trainers]


@pytest.mark.parametrize("flags", [[], ["--job=no", "--pythonpath=/opt", "--strimzi-user=u"]])
def test_injecting_any_kind_twice_changes_nothing(local, flags):
    once = inject(local, samples().values(), *flags).stdout
    assert len(documents(once)) == len(samples())
    assert inject(local, once, *flags).stdout == once


def test_a_command_that_the_controller_rewrites_is_not_relied_on(local):
    volcano = samples()["Volcano"]
    volcano["spec"]["plugins"] = {"ray": []}
    names = "ClusterTrainingRuntime", "RayCluster", "RayJob"
    for before in (volcano, *(samples()[name] for name in names)):
        after = injected(local, before)
        for old, new in zip(templates(before), templates(after), strict=True):
            (old_trainer,), (trainer,) = old["spec"]["containers"], new["spec"]["containers"]
            assert trainer.get("command") == old_trainer.get("command")
            assert new == old or {"name": "PYTHONPATH", "value": HOOK} in trainer["env"]


@pytest.mark.parametrize("sample", ["RayCluster", "MPIJob"])
def test_where_the_operator_runs_the_first_container_that_is_the_trainer(local, sample):
    before = samples()[sample]
    for each in templates(before):
        each["spec"]["containers"].append({"name": "logs", "image": "logs"})
        each["metadata"] = {"annotations": {"kubectl.kubernetes.io/default-container": "logs"}}
    for each in templates(injected(local, before)):
        assert ["env" in container for container in each["spec"]["containers"]] == [True, False]


@pytest.mark.parametrize(
    ("flags", "tasks", "containers"),
    [
        ([], ["head", "worker"], ["head", "worker"]),
        (["--head=a", "-worker", "b", "--workerContainer=ray"], ["a", "b"], ["head", "ray"]),
    ],
)
def test_volcanos_ray_is_traced_in_the_container_that_runs_it(local, flags, tasks, containers):
    job = samples()["Volcano"]
    job["spec"]["plugins"] = {"ray": flags}
    for task, name, container in zip(job["spec"]["tasks"], tasks, containers, strict=True):
        task["name"] = name
        task["template"]["spec"]["containers"].append({"name": container, "image": "ray"})
    for each in templates(injected(local, job)):
        assert ["env" in container for container in each["spec"]["containers"]] == [False, True]


def test_changing_a_runtime_of_a_cluster_is_warned_of(local):
    runtime = samples()["ClusterTrainingRuntime"]
    assert inject(local, [runtime], "--pythonpath=").stderr == ""
    runtime["metadata"]["uid"] = "1"
    assert "cannot be suspended or resumed" in inject(local, [runtime]).stderr


def test_optional_parts_that_are_missing_stay_missing(local):
    leaderless, head_only = samples()["LeaderWorkerSet"], samples()["RayCluster"]
    del leaderless["spec"]["leaderWorkerTemplate"]["leaderTemplate"]
    del head_only["spec"]["workerGroupSpecs"]
    assert list(injected(local, leaderless)["spec"]["leaderWorkerTemplate"]) == ["workerTemplate"]
    assert list(injected(local, head_only)["spec"]) == ["headGroupSpec"]


def test_a_job_without_pods_of_its_own_is_told_where_the_sidecar_goes(local):
    on_cluster = workload("ray.io/v1", "RayJob", clusterSelector={"ray.io/cluster": "llama"})
    for job, owner in ((TRAIN_JOB, "ClusterTrainingRuntime"), (on_cluster, "RayCluster")):
        advice = f"kubectl get {owner} llama -o yaml | ticktrace inject -"
        refused = inject(local, [job], code=2)
        assert (advice in refused.stderr, refused.stdout) == (True, "")
        other = samples()["Deployment"] | {"metadata": {"name": "other"}}
        assert advice in inject(local, [job, other]).stderr
        together = inject(local, [job, samples()[owner]], "--pythonpath=")
        assert (documents(together.stdout)[0], together.stderr) == (job, "")


def test_what_an_operator_would_refuse_or_fail_on_is_refused_first(local):
    pinned = samples()["Volcano"]
    pinned["spec"]["tasks"][1]["topologyPolicy"] = "single-numa-node"
    assert "spec.tasks[1] has a topologyPolicy" in inject(local, [pinned], code=2).stderr
    inject(local, [pinned], "--cpu=1")
    half = inject(local, [samples()["MPIJob"]], "--container=launcher", code=2)
    assert "Worker.template has no container that --container names" in half.stderr
    broken = samples()["RayCluster"]
    broken["spec"]["workerGroupSpecs"] = {"gpu": 1}
    assert "workerGroupSpecs is {'gpu': 1}, expected a list" in (
        inject(local, json.dumps(broken), code=2).stderr
    )


def test_what_would_lose_or_mix_up_jobs_is_warned_of(local):
    shared = inject(local, [samples()["TrainingRuntime"]], "--job=x")
    assert "all its TrainJobs are one job" in shared.stderr
    job = samples()["RayJob"]
    for value, is_lost in (("/src", True), ("/src:${PYTHONPATH}", False)):
        job["spec"]["runtimeEnvYAML"] = f'env_vars:\n  PYTHONPATH: "{value}"\n'
        assert ("replaces PYTHONPATH" in inject(local, [job]).stderr) == is_lost
