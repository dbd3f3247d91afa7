{{/*
A pod template that runs a ticktrace command, with what that needs to reach Kafka.
It takes the dict of ticktrace.pod, and `store`: "read" or "write" if the command uses it.
*/}}
{{- define "ticktrace.command" -}}
{{- $root := .root }}
{{- $kafka := $root.Values.kafka }}
{{- $volumes := deepCopy (.volumes | default dict) }}
{{- $secrets := dict "ca" $kafka.tls.caSecret "client" $kafka.tls.clientSecret "sasl" $kafka.sasl.secret "strimzi" $kafka.strimziUser }}
{{- $env := dict
  "TICKTRACE_BROKERS" (include "ticktrace.brokers" $root)
  "TICKTRACE_TOPIC_PREFIX" $kafka.topicPrefix
  "TICKTRACE_SECURITY_PROTOCOL" $kafka.securityProtocol
  "TICKTRACE_TLS_CA_FILE" (and $secrets.ca (print "/etc/ticktrace/ca/" $kafka.tls.caKey))
  "TICKTRACE_TLS_CERT_FILE" (and $secrets.client (print "/etc/ticktrace/client/" $kafka.tls.certKey))
  "TICKTRACE_TLS_KEY_FILE" (and $secrets.client (print "/etc/ticktrace/client/" $kafka.tls.keyKey))
  "TICKTRACE_SASL_MECHANISM" $kafka.sasl.mechanism
  "TICKTRACE_SASL_USERNAME" $kafka.sasl.username
  "TICKTRACE_SASL_TOKEN_URL" $kafka.sasl.tokenUrl
  "TICKTRACE_SASL_SCOPE" $kafka.sasl.scope
  "TICKTRACE_SASL_EXTENSIONS" $kafka.sasl.extensions
  "TICKTRACE_STRIMZI_USER_DIR" (and $secrets.strimzi "/etc/ticktrace/strimzi") }}
{{- $pod := merge (dict "labels" dict "spec" dict) . }}

{{- if $kafka.sasl.audience }}
{{- $token := dict "serviceAccountToken" (dict "audience" $kafka.sasl.audience "path" "token") }}
{{- $_ := set $volumes "/etc/ticktrace/token" (dict "name" "kafka-token" "readOnly" true "projected" (dict "sources" (list $token))) }}
{{- $_ = set $env "TICKTRACE_SASL_TOKEN_FILE" "/etc/ticktrace/token/token" }}
{{- else if not $secrets.sasl }}
{{- else if eq $kafka.sasl.mechanism "AWS_MSK_IAM" }}
{{- $_ := set $env "AWS_SHARED_CREDENTIALS_FILE" "/etc/ticktrace/sasl/credentials" }}
{{- else if and (eq $kafka.sasl.mechanism "OAUTHBEARER") (not $kafka.sasl.tokenUrl) }}
{{- $_ := set $env "TICKTRACE_SASL_TOKEN_FILE" "/etc/ticktrace/sasl/token" }}
{{- else }}
{{- $_ := set $env "TICKTRACE_SASL_PASSWORD_FILE" (print "/etc/ticktrace/sasl/" $kafka.sasl.passwordKey) }}
{{- end }}
{{- if include "ticktrace.hasAccounts" $root }}
{{- $account := eq .component "topics" | ternary "topics" "worker" }}
{{- $_ := set $pod.spec "serviceAccountName" (printf "%s-%s" (include "ticktrace.name" $root) $account) }}
{{- end }}

{{- if .store }}
{{- $store := $root.Values.store }}
{{- $_ := set $pod.spec "serviceAccountName" (printf "%s-store" (include "ticktrace.name" $root)) }}
{{- if $store.s3.url }}
{{- $_ = set $secrets "s3" $store.s3.secret }}
{{- $env = merge $env (dict
  "TICKTRACE_STORE" $store.s3.url
  "AWS_ENDPOINT_URL" $store.s3.endpoint
  "AWS_DEFAULT_REGION" $store.s3.region
  "AWS_SHARED_CREDENTIALS_FILE" (and $store.s3.secret "/etc/ticktrace/s3/credentials")) }}
{{- else }}
{{- $claim := $store.claim.existing | default (printf "%s-store" (include "ticktrace.name" $root)) }}
{{- $_ = set $env "TICKTRACE_STORE" "/var/lib/ticktrace/store" }}
{{- $_ = set $volumes "/var/lib/ticktrace" (dict "name" "store" "readOnly" (eq .store "read") "persistentVolumeClaim" (dict "claimName" $claim)) }}
{{- if eq $store.claim.accessMode "ReadWriteOnce" }}
{{- $together := dict "ticktrace/store" $root.Release.Name }}
{{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" $together) }}
{{- $_ = merge $pod.labels $together }}
{{- $_ = set $pod "affinity" (dict "podAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" (list $term))) }}
{{- end }}
{{- end }}
{{- end }}

{{- range $use, $secret := $secrets }}
{{- with $secret }}
{{- $_ := set $volumes (print "/etc/ticktrace/" $use) (dict "name" $use "readOnly" true "secret" (dict "secretName" .)) }}
{{- end }}
{{- end }}

{{- $own := .values.env | default list }}
{{- range $own }}
{{- $_ := unset $env .name }}
{{- end }}
{{- $variables := list }}
{{- range $name, $value := $env }}
{{- with $value }}
{{- /* The kubelet would expand $(NAME). */}}
{{- $variables = append $variables (dict "name" $name "value" (replace "$" "$$" .)) }}
{{- end }}
{{- end }}

{{- $container := dict "image" (include "ticktrace.image" $root) "imagePullPolicy" $root.Values.image.pullPolicy "env" (concat $variables $own) }}
{{- $_ := set $pod "container" (merge $container .container) }}
{{- include "ticktrace.pod" (set $pod "volumes" $volumes) }}
{{- end }}

{{/* A worker's Deployment. It takes root, component, values, store, `args`, and `stage` if lag scales it. */}}
{{- define "ticktrace.worker" -}}
{{- $listen := list (print "--metrics-host=" .root.Values.pods.listenAddress) "--metrics-port=9464" }}
{{- $container := include "ticktrace.probes" (list "metrics" "/healthz" "/readyz") | fromYaml }}
{{- $_ := merge $container (dict "args" (concat .args $listen) "ports" (list (dict "name" "metrics" "containerPort" 9464))) }}
{{- $isScaled := and .stage .root.Values.autoscaling.enabled }}
{{- $about := merge (dict "container" $container "labels" (dict "ticktrace/worker" "true") "isScaled" $isScaled) . }}
{{- include "ticktrace.deployment" (set $about "pod" (include "ticktrace.command" $about)) }}
{{- if $isScaled }}
{{- include "ticktrace.scaler" . }}
{{- end }}
{{- end }}

{{/* It takes a list: the port's name, and the paths for liveness and readiness. */}}
{{- define "ticktrace.probes" -}}
startupProbe:
  httpGet: {port: {{ index . 0 }}, path: {{ index . 1 }}}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 90
livenessProbe:
  httpGet: {port: {{ index . 0 }}, path: {{ index . 1 }}}
  periodSeconds: 20
  timeoutSeconds: 10
readinessProbe:
  httpGet: {port: {{ index . 0 }}, path: {{ index . 2 }}}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}

{{/*
The lag is the workers' own count of unread records. Committed offsets would mislead:
pair, summarize and the sinks hold theirs back for minutes, to be able to read back.
*/}}
{{- define "ticktrace.scaler" -}}
{{- $root := .root }}
{{- $name := printf "%s-%s" (include "ticktrace.name" $root) .component }}
{{- $trial := printf "http://%s:9090" (include "ticktrace.host" (list $root "prometheus")) }}
{{- $series := printf "ticktrace_worker_lag_records{stage=%q,namespace=%q,release=%q}" .stage $root.Release.Namespace $root.Release.Name }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "ticktrace.metadata" (list $root .component) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ $name }}
  minReplicaCount: {{ max 1 .values.replicas }}
  maxReplicaCount: {{ min .values.maxReplicas $root.Values.topics.partitions | max 1 .values.replicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: # A worker that keeps up has no lag, however busy it is.
          stabilizationWindowSeconds: 900
          policies:
            - {type: Pods, value: 1, periodSeconds: 600}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ $root.Values.autoscaling.prometheusUrl | default $trial | quote }}
        query: {{ printf "sum(max by (partition) (min_over_time(%s[2m])))" $series | quote }}
        threshold: {{ int $root.Values.autoscaling.lagRecords | quote }}
{{- end }}
