apiVersion: v2
name: ticktrace
description: An always-on tracer for distributed training
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0" # native sidecars, for the training pods
keywords: [tracing, profiling, training, kafka]
