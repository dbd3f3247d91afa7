{{- if .Values.trial.monitoring }}
{{- $name := include "ticktrace.name" . }}
{{- $values := .Values.trial.grafana }}
{{- range $kind := list "datasources" "dashboards" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "ticktrace.metadata" (list $ (print "grafana-" $kind)) | nindent 2 }}
data:
  ticktrace.yaml: |
    {{- $.Files.Get (printf "files/grafana/%s.yaml" $kind) | trim | nindent 4 }}
{{- end }}
{{- $env := list (dict "name" "PROMETHEUS_URL" "value" (printf "http://%s:9090" (include "ticktrace.host" (list . "prometheus")))) }}
{{- range .Files.Lines "files/grafana/settings.env" }}
{{- if hasPrefix "GF_" . }}
{{- $env = append $env (dict "name" (splitn "=" 2 .)._0 "value" (splitn "=" 2 .)._1) }}
{{- end }}
{{- end }}
{{- $container := include "ticktrace.probes" (list "http" "/api/health" "/api/health") | fromYaml }}
{{- $_ := merge $container (dict "image" $values.image "env" $env "ports" (list (dict "name" "http" "containerPort" 3000))) }}
{{- $volumes := dict
  "/etc/grafana/provisioning/datasources" (dict "name" "sources" "configMap" (dict "name" (print $name "-grafana-datasources")))
  "/etc/grafana/provisioning/dashboards" (dict "name" "providers" "configMap" (dict "name" (print $name "-grafana-dashboards")))
  "/etc/dashboards" (dict "name" "dashboards" "configMap" (dict "name" (print $name "-dashboards")))
  "/tmp" (dict "name" "tmp" "emptyDir" dict)
  "/var/lib/grafana" (dict "name" "data" "emptyDir" dict) }}
{{- $about := dict "root" . "component" "grafana" "values" $values "container" $container "volumes" $volumes }}
{{- include "ticktrace.deployment" (set $about "pod" (include "ticktrace.pod" $about)) }}
{{- include "ticktrace.service" (list . "grafana" 3000) }}
{{- end }}
