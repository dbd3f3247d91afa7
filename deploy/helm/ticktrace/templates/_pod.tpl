{{/*
A pod template with one container. It takes a dict:
  root, component
  values     the component's own values
  container  what is particular to the container
  volumes    by mount path: a volume, with its name
  labels, annotations, spec, affinity   optional additions
*/}}
{{- define "ticktrace.pod" -}}
{{- $root := .root }}
{{- $pods := $root.Values.pods }}
{{- $selector := include "ticktrace.selector" (list $root .component) | fromYaml -}}
metadata:
  labels:
    {{- merge (dict) $selector (.labels | default dict) $pods.labels | toYaml | nindent 4 }}
  {{- with merge (dict) (.annotations | default dict) $pods.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .spec }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  automountServiceAccountToken: false
  enableServiceLinks: false # They would be variables that begin with TICKTRACE_.
  terminationGracePeriodSeconds: {{ int $pods.terminationGracePeriodSeconds }}
  {{- with $pods.priorityClassName }}
  priorityClassName: {{ quote . }}
  {{- end }}
  {{- with $root.Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- with .values.nodeSelector | default $pods.nodeSelector }}
  nodeSelector:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with .values.tolerations | default $pods.tolerations }}
  tolerations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with merge (dict) (deepCopy (.values.affinity | default dict)) (.affinity | default dict) }}
  affinity:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  securityContext:
    {{- $restricted := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") "fsGroupChangePolicy" "OnRootMismatch" }}
    {{- mergeOverwrite $restricted ($pods.securityContext | default dict) | toYaml | nindent 4 }}
  containers:
    - name: {{ .component }}
      {{- toYaml .container | nindent 6 }}
      resources:
        {{- .values.resources | default dict | toYaml | nindent 8 }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      {{- with .volumes }}
      volumeMounts:
        {{- range $path, $volume := . }}
        - name: {{ $volume.name }}
          mountPath: {{ $path }}
          {{- if $volume.readOnly }}
          readOnly: true
          {{- end }}
        {{- end }}
  volumes:
    {{- range . }}
    {{- if not .fromTemplate }}
    - {{ omit . "readOnly" | toYaml | indent 6 | trim }}
    {{- end }}
    {{- end }}
      {{- end }}
{{- end }}

{{/*
A Deployment and its disruption budget. It takes the dict of ticktrace.pod, and `pod`, the result.
Pods that are tied to the store's node get no budget: none can start elsewhere until all have left,
so a drain would wait for ever.
*/}}
{{- define "ticktrace.deployment" -}}
{{- $who := list .root .component }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "ticktrace.metadata" $who | nindent 2 }}
spec:
  {{- if not .isScaled }}
  replicas: {{ hasKey .values "replicas" | ternary .values.replicas 1 | int }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "ticktrace.selector" $who | nindent 6 }}
  template:
    {{- .pod | nindent 4 }}
{{- $isTiedToNode := .pod | fromYaml | dig "metadata" "labels" "ticktrace/store" "" }}
{{- if and .root.Values.disruptionBudgets.enabled (hasKey .values "replicas") (not $isTiedToNode) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "ticktrace.metadata" $who | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # All are unready while Kafka is away.
  selector:
    matchLabels:
      {{- include "ticktrace.selector" $who | nindent 6 }}
{{- end }}
{{- end }}

{{/* It takes a list: the root, the component and its port. */}}
{{- define "ticktrace.service" -}}
{{- $who := initial . }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "ticktrace.metadata" $who | nindent 2 }}
spec:
  selector:
    {{- include "ticktrace.selector" $who | nindent 4 }}
  ports:
    - name: http
      port: {{ last . }}
      targetPort: http
{{- end }}

{{/* A port for a listener, with the address that the values give. It takes a list: the root, and the port. */}}
{{- define "ticktrace.listen" -}}
{{- $address := (first .).Values.pods.listenAddress -}}
{{ contains ":" $address | ternary (printf "[%s]" $address) $address }}:{{ last . }}
{{- end }}
