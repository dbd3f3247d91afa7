{{- if .Values.topics.create }}
{{- $args := list "topics" "create" (print "--partitions=" (int .Values.topics.partitions)) }}
{{- with .Values.topics.replicationFactor }}
{{- $args = append $args (print "--replication-factor=" (int .)) }}
{{- end }}
{{- $resources := dict "requests" (dict "cpu" "50m" "memory" "128Mi") "limits" (dict "memory" "512Mi") }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- if .Values.kafka.brokers }}
  {{- include "ticktrace.metadata" (list . "topics") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  {{- else }}
  {{- /* No hook fits the trial's broker: one before the install finds none, and with --wait one after it waits for workers that wait for topics. */}}
  {{- include "ticktrace.metadata" (list . (print "topics-" .Release.Revision)) | nindent 2 }}
  {{- end }}
spec:
  backoffLimit: {{ .Values.kafka.brokers | empty | ternary 20 2 }}
  template:
    {{- $spec := dict "restartPolicy" (.Values.kafka.brokers | empty | ternary "OnFailure" "Never") }}
    {{- include "ticktrace.command" (dict "root" . "component" "topics" "values" (dict "resources" $resources) "spec" $spec "container" (dict "args" $args)) | nindent 4 }}
{{- end }}
