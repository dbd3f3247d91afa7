"""Small CustomResourceDefinitions that stand in for the operators' own.

Each has only the fields that the samples in `operators.py` use, and none of the operator's rules.
A pod template has Kubernetes' whole schema, as it has in the operators' Go types.
"""

from typing import NamedTuple

POD = "io.k8s.api.core.v1.PodTemplateSpec"
METADATA = "io.k8s.apimachinery.pkg.apis.meta.v1.ObjectMeta"
SCALARS = {str: "string", int: "integer", bool: "boolean"}
KEPT_KEYWORDS = "type", "required", "enum", "x-kubernetes-list-type", "x-kubernetes-list-map-keys"


class MapOf(NamedTuple):
    """A mapping with any keys."""

    values: object


JOBSET = {
    "replicatedJobs": [{"name": str, "template": {"metadata": METADATA, "spec": {"template": POD}}}]
}
ROLES = MapOf({"replicas": int, "template": POD})
RUNTIME = {
    "mlPolicy": {"numNodes": int, "torch": {}, "mpi": {"runLauncherAsNode": bool}},
    "template": {"spec": JOBSET},
}
RAY_GROUP = {"rayStartParams": MapOf(str), "template": POD}
RAY_CLUSTER = {
    "headGroupSpec": RAY_GROUP,
    "workerGroupSpecs": [RAY_GROUP | {"groupName": str, "minReplicas": int, "maxReplicas": int}],
}
SPECS = {
    ("jobset.x-k8s.io/v1alpha2", "JobSet"): JOBSET,
    ("kubeflow.org/v1", "PyTorchJob"): {"pytorchReplicaSpecs": ROLES},
    ("kubeflow.org/v2beta1", "MPIJob"): {"mpiReplicaSpecs": ROLES},
    ("trainer.kubeflow.org/v1alpha1", "TrainingRuntime"): RUNTIME,
    ("trainer.kubeflow.org/v1alpha1", "ClusterTrainingRuntime"): RUNTIME,
    ("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet"): {
        "leaderWorkerTemplate": {"leaderTemplate": POD, "workerTemplate": POD}
    },
    ("ray.io/v1", "RayCluster"): RAY_CLUSTER,
    ("ray.io/v1", "RayJob"): {
        "entrypoint": str,
        "rayClusterSpec": RAY_CLUSTER,
        "submitterPodTemplate": POD,
    },
    ("batch.volcano.sh/v1alpha1", "Job"): {
        "plugins": MapOf([str]),
        "tasks": [{"name": str, "replicas": int, "template": POD}],
    },
}
CLUSTER_SCOPED = {"ClusterTrainingRuntime"}


def definition(kind, api_version, schema):
    group, version = api_version.split("/")
    plural = f"{kind.lower()}s"
    served = {"name": version, "served": True, "storage": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Cluster" if kind in CLUSTER_SCOPED else "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [served | {"schema": {"openAPIV3Schema": schema}}],
        },
    }


def definitions(core_schemas):
    """One for each kind. `core_schemas` are those of an API server's `/openapi/v3/api/v1`."""
    return [
        definition(kind, api_version, schema_of({"spec": spec}, core_schemas))
        for (api_version, kind), spec in SPECS.items()
    ]


def schema_of(shape, core_schemas):
    """The schema of a shape in `SPECS`. A string there names one of Kubernetes' own types."""
    if isinstance(shape, str):
        return structural(core_schemas[shape], core_schemas)
    if isinstance(shape, MapOf):
        return {"type": "object", "additionalProperties": schema_of(shape.values, core_schemas)}
    if isinstance(shape, list):
        return {"type": "array", "items": schema_of(shape[0], core_schemas)}
    if isinstance(shape, dict):
        fields = {name: schema_of(each, core_schemas) for name, each in shape.items()}
        return {"type": "object", "properties": fields}
    return {"type": SCALARS[shape]}


def structural(schema, core_schemas):
    """An OpenAPI schema as a definition has to have it: no reference, and one type to a field."""
    if "allOf" in schema:  # It wraps a reference that has a description.
        (schema,) = schema["allOf"]
    if "$ref" in schema:
        schema = core_schemas[schema["$ref"].rpartition("/")[2]]
    if "oneOf" in schema:  # a quantity or a port
        return {"x-kubernetes-int-or-string": True}
    made = {keyword: schema[keyword] for keyword in KEPT_KEYWORDS if keyword in schema}
    for keyword in schema.keys() & {"items", "additionalProperties"}:
        made[keyword] = structural(schema[keyword], core_schemas)
    for name, field in schema.get("properties", {}).items():
        made.setdefault("properties", {})[name] = structural(field, core_schemas)
        # A list's key needs its default. That of a required field would hide that it is missing.
        if field.get("default", {}) != {} and name not in schema.get("required", ()):
            made["properties"][name]["default"] = field["default"]
    return made
