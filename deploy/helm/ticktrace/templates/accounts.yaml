{{- $forKafka := .Values.kafka.sasl.serviceAccountAnnotations | default dict }}
{{- $accounts := dict "store" (merge (dict) (.Values.serviceAccount.annotations | default dict) $forKafka) }}
{{- if include "ticktrace.hasAccounts" . }}
{{- $_ := set $accounts "worker" $forKafka }}
{{- if .Values.topics.create }}
{{- /* The Job that makes the topics is a hook, which runs before the release's own objects exist. */}}
{{- $hook := dict
  "helm.sh/hook" "pre-install,pre-upgrade"
  "helm.sh/hook-weight" "-1"
  "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $_ = set $accounts "topics" (merge $hook $forKafka) }}
{{- end }}
{{- end }}
{{- range $name, $annotations := $accounts }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "ticktrace.metadata" (list $ $name) | nindent 2 }}
  {{- with $annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
{{- end }}
