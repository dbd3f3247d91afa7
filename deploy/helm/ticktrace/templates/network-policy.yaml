{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $own := dict "podSelector" (dict "matchLabels" (include "ticktrace.release" $ | fromYaml)) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "ticktrace.metadata" (list $ "network") | nindent 2 }}
spec:
  {{- toYaml $own | nindent 2 }}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
  ingress:
    - from: [{{ toJson $own }}]
    {{- if not $.Values.kafka.brokers }}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              ticktrace/injected: "true"
      ports: [{port: 9092}]
    {{- end }}
    {{- with .metricsFrom }}
    - from: {{ toJson . }}
      ports: [{port: 9464}, {port: 9090}]
    {{- end }}
    {{- with .webFrom }}
    - from: {{ toJson . }}
      ports: [{port: 9465}, {port: 3000}]
    {{- end }}
  {{- with .egress }}
  egress:
    - to: [{{ toJson $own }}]
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
