{{- with .Values.web }}
{{- if .enabled }}
{{- $secret := include "ticktrace.tokenSecret" $ }}
{{- $args := list "web" (print "--host=" $.Values.pods.listenAddress) "--port=9465" "--token-file=/etc/ticktrace/web/token"
  (print "--perfetto-url=" .perfettoUrl)
  (print "--max-events=" (int .maxEvents)) }}
{{- $container := include "ticktrace.probes" (list "http" "/healthz" "/healthz") | fromYaml }}
{{- $_ := merge $container (dict "args" $args "ports" (list (dict "name" "http" "containerPort" 9465))) }}
{{- $volumes := dict "/etc/ticktrace/web" (dict "name" "token" "readOnly" true "secret" (dict "secretName" $secret)) }}
{{- $about := dict "root" $ "component" "web" "values" . "container" $container "volumes" $volumes "store" "read" }}
{{- include "ticktrace.deployment" (set $about "pod" (include "ticktrace.command" $about)) }}
{{- include "ticktrace.service" (list $ "web" 9465) }}
{{- if not .tokenSecret }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "ticktrace.metadata" (list $ "web") | nindent 2 }}
data:
  token: {{ lookup "v1" "Secret" $.Release.Namespace $secret | dig "data" "token" (randAlphaNum 32 | b64enc) | quote }}
{{- end }}
{{- end }}
{{- end }}
