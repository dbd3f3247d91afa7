"""A workload of each kind that has an operator, and the pods that its controller makes of it.

The labels and the paths are those in the operators' sources, and share nothing with `inject`.
"""

from copy import deepcopy

CONFINED = {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}}
UNPRIVILEGED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
SSHD = ["/usr/sbin/sshd", "-De"]


def template(name="main", command=("python", "train.py")):
    """A pod that passes "restricted"."""
    container = {"name": name, "image": "python", "securityContext": UNPRIVILEGED}
    container |= {"command": list(command)} if command else {}
    return deepcopy({"spec": {"securityContext": CONFINED, "containers": [container]}})


def workload(api_version, kind, **spec):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": "llama"}, "spec": spec}


def replicated(name, pod, step=None):
    metadata = {"metadata": {"labels": {STEP: step}}} if step else {}
    return {"name": name, "template": metadata | {"spec": {"template": pod}}}


def runtime(kind, policy, *jobs):
    jobs = {"spec": {"replicatedJobs": list(jobs)}}
    return workload("trainer.kubeflow.org/v1alpha1", kind, mlPolicy=policy, template=jobs)


def ray_cluster():
    group = {"groupName": "gpu", "rayStartParams": {}, "minReplicas": 1, "maxReplicas": 2}
    return {
        "headGroupSpec": {"rayStartParams": {}, "template": template("head", None)},
        "workerGroupSpecs": [group | {"template": template("worker", ["pip install torch"])}],
    }


def roles(**templates):
    return {role: {"replicas": 1, "template": each} for role, each in templates.items()}


def samples():
    labels = {"app": "llama"}
    return {
        "Deployment": workload(
            "apps/v1",
            "Deployment",
            selector={"matchLabels": labels},
            template=template() | {"metadata": {"labels": dict(labels)}},
        ),
        "JobSet": workload(
            "jobset.x-k8s.io/v1alpha2", "JobSet", replicatedJobs=[replicated("w", template())]
        ),
        "PyTorchJob": workload(
            "kubeflow.org/v1",
            "PyTorchJob",
            pytorchReplicaSpecs=roles(Master=template("pytorch"), Worker=template("pytorch")),
        ),
        "ClusterTrainingRuntime": runtime(
            "ClusterTrainingRuntime",
            {"numNodes": 2, "torch": {}},
            replicated("data", template("dataset-initializer"), "dataset-initializer"),
            replicated("node", template("node"), "trainer"),
        ),
        "TrainingRuntime": runtime(
            "TrainingRuntime",
            {"numNodes": 2, "mpi": {"runLauncherAsNode": True}},
            replicated("node", template("node", SSHD)),
            replicated("launcher", template("node", None), "trainer"),
        ),
        "MPIJob": workload(
            "kubeflow.org/v2beta1",
            "MPIJob",
            mpiReplicaSpecs=roles(
                Launcher=template("launcher", ["mpirun", "python", "train.py"]),
                Worker=template("worker", None),
            ),
        ),
        "LeaderWorkerSet": workload(
            "leaderworkerset.x-k8s.io/v1",
            "LeaderWorkerSet",
            leaderWorkerTemplate={"leaderTemplate": template(), "workerTemplate": template()},
        ),
        "RayCluster": workload("ray.io/v1", "RayCluster", **ray_cluster()),
        "RayJob": workload(
            "ray.io/v1",
            "RayJob",
            entrypoint="python train.py",
            rayClusterSpec=ray_cluster(),
            submitterPodTemplate=template("submitter"),
        ),
        "Volcano": workload(
            "batch.volcano.sh/v1alpha1",
            "Job",
            plugins={"ssh": [], "svc": []},
            tasks=[{"name": name, "replicas": 1, "template": template()} for name in ("a", "b")],
        ),
    }


JOBSET = {"jobset.sigs.k8s.io/jobset-name": "a-job", "jobset.sigs.k8s.io/jobset-uid": "uid"}
KUBEFLOW = {"training.kubeflow.org/job-name": "llama"}
LABELS = {
    "Deployment": {},
    "JobSet": JOBSET | {"jobset.sigs.k8s.io/jobset-name": "llama"},
    "PyTorchJob": KUBEFLOW,
    "ClusterTrainingRuntime": JOBSET,
    "TrainingRuntime": JOBSET,
    "MPIJob": KUBEFLOW,
    "LeaderWorkerSet": {
        "leaderworkerset.sigs.k8s.io/name": "llama",
        "leaderworkerset.sigs.k8s.io/group-key": "group-0",
    },
    "RayCluster": {"ray.io/cluster": "llama"},
    "RayJob": {"ray.io/cluster": "llama-x7k2p"},
    "Volcano": {"volcano.sh/job-name": "llama"},
}
ANNOTATIONS = {"Volcano": {"scheduling.k8s.io/group-name": "llama-uid"}}


def templates(value):
    """Every pod template, wherever it is."""
    if isinstance(value, dict) and "containers" in value.get("spec", ()):
        return [value]
    children = value.values() if isinstance(value, dict) else value
    return [
        found for each in children if isinstance(each, dict | list) for found in templates(each)
    ]


def pods(sample, workload):
    """One pod of each template, as the controller of this sample labels it."""
    made = []
    for index, each in enumerate(deepcopy(templates(workload["spec"]))):
        given = each.get("metadata", {})
        metadata = {
            "name": f"{sample.lower()}-{index}",
            "labels": given.get("labels", {}) | LABELS[sample],
            "annotations": given.get("annotations", {}) | ANNOTATIONS.get(sample, {}),
        }
        spec = {"serviceAccountName": "default"} | each["spec"]  # as a cluster admits it
        made.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    return made
