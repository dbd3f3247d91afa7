{{/*
With networkPolicy.enabled it covers all the release's pods. Otherwise it covers those of the
trial, which have no authentication.
*/}}
{{- $trial := list }}
{{- if not .Values.kafka.brokers }}
{{- $trial = append $trial "kafka" }}
{{- end }}
{{- if .Values.trial.monitoring }}
{{- $trial = concat $trial (list "prometheus" "grafana") }}
{{- end }}
{{- with .Values.networkPolicy }}
{{- if or .enabled (and $trial (dig "trial" true .)) }}
{{- $own := dict "podSelector" (dict "matchLabels" (include "ticktrace.release" $ | fromYaml)) }}
{{- $egress := and .enabled .egress }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "ticktrace.metadata" (list $ "network") | nindent 2 }}
spec:
  {{- toYaml $own | nindent 2 }}
    {{- if not .enabled }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: {{ toJson $trial }}}
    {{- end }}
  policyTypes: [Ingress{{ if $egress }}, Egress{{ end }}]
  ingress:
    - from: [{{ toJson $own }}]
    {{- if not $.Values.kafka.brokers }}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              ticktrace/injected: "true"
        {{- range .kafkaFrom }}
        - {{ toJson . }}
        {{- end }}
      ports: [{port: 9092}]
    {{- end }}
    {{- if and $.Values.autoscaling.enabled (not $.Values.autoscaling.prometheusUrl) }}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              app: keda-operator
      ports: [{port: 9090}]
    {{- end }}
    {{- with .metricsFrom }}
    - from: {{ toJson . }}
      ports: [{port: 9464}, {port: 9090}]
    {{- end }}
    {{- with .webFrom }}
    - from: {{ toJson . }}
      ports: [{port: 9465}, {port: 3000}]
    {{- end }}
  {{- with $egress }}
  egress:
    - to: [{{ toJson $own }}]
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
