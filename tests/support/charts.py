"""Renders the chart with the real Helm."""

import json
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy" / "helm" / "ticktrace"
PEER = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
# Every option that the defaults leave off.
PRODUCTION = {
    "image": {"pullSecrets": ["pull"]},
    "kafka": {
        "brokers": "kafka-0.example:9093,kafka-1.example:9093",
        "tls": {"caSecret": "ca", "clientSecret": "client"},
        "sasl": {"mechanism": "SCRAM-SHA-512", "username": "a$(b)", "secret": "sasl"},
    },
    "topics": {"partitions": 4, "replicationFactor": 3},
    "store": {"s3": {"url": "s3://bucket/traces", "region": "eu-west-1", "secret": "s3"}},
    "convert": {"replicas": 2, "env": [{"name": "TICKTRACE_SESSION_SECONDS", "value": "10"}]},
    "pair": {"maxHalves": 2_000_000, "tolerations": [{"operator": "Exists"}]},
    "prometheusSink": {"shards": 2, "replicas": 2},
    "web": {"url": "https://example.com/ticktrace/"},
    "pods": {"labels": {"team": "ml"}, "annotations": {"a": "b"}, "nodeSelector": {"pool": "cpu"}},
    "serviceAccount": {"annotations": {"role": "traces"}},
    "networkPolicy": {
        **{"enabled": True, "metricsFrom": [PEER], "webFrom": [PEER]},
        "egress": [{"ports": [{"port": 9093}, {"port": 443}]}],
    },
    "autoscaling": {"enabled": True, "prometheusUrl": "http://prometheus.monitoring:9090"},
    "podMonitor": {"enabled": True, "shippers": True, "labels": {"release": "stack"}},
    "prometheusRule": {"enabled": True, "runbookUrl": "https://example.com/alerts.md"},
    "dashboards": {"enabled": True},
    "trial": {"monitoring": False},
}


def documents(text):
    """As Kubernetes reads them, in YAML 1.1."""
    return [document for document in yaml.safe_load_all(text) if document]


class Helm:
    def __init__(self, program):
        self._program = program

    def call(self, *arguments, values=None, **options):
        given = [] if values is None else ["--values=-"]
        command = [self._program, *map(str, arguments), *given]
        text = json.dumps(values)
        return subprocess.run(command, input=text, capture_output=True, text=True, **options)

    def template(self, values, release="ticktrace"):
        return self.call("template", release, CHART, "--namespace=ticktrace", values=values)

    def render(self, values, release="ticktrace"):
        """The objects, by kind and name."""
        done = self.template(values, release)
        assert (done.returncode, done.stderr) == (0, "")
        return {(o["kind"], o["metadata"]["name"]): o for o in documents(done.stdout)}
