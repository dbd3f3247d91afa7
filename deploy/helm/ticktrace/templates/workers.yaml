{{- with .Values.convert }}
{{- include "ticktrace.worker" (dict "root" $ "component" "convert" "stage" "convert" "values" . "args" (list "process" "convert")) }}
{{- end }}

{{- with .Values.pair }}
{{- $args := list "process" "pair"
  (print "--grace-seconds=" .graceSeconds)
  (print "--window-seconds=" .windowSeconds)
  (print "--max-halves=" (int .maxHalves)) }}
{{- include "ticktrace.worker" (dict "root" $ "component" "pair" "stage" "pair" "values" . "args" $args) }}
{{- end }}

{{- with .Values.summarize }}
{{- include "ticktrace.worker" (dict "root" $ "component" "summarize" "stage" "summarize" "values" . "args" (list "process" "summarize")) }}
{{- else }}
{{- fail "there are no values for summarize: upgrade with --reset-then-reuse-values, not --reuse-values" }}
{{- end }}

{{- with .Values.traceSink }}
{{- $args := list "sink" "traces" (print "--files=" .files) (print "--roll-seconds=" .rollSeconds) }}
{{- with $.Values.store.retention }}
{{- $args = append $args (print "--retention=" .) }}
{{- end }}
{{- with $.Values.store.summaryRetention }}
{{- $args = append $args (print "--summary-retention=" .) }}
{{- end }}
{{- include "ticktrace.worker" (dict "root" $ "component" "trace-sink" "stage" "traces" "values" . "args" $args "store" "write") }}
{{- end }}

{{- $sink := .Values.prometheusSink }}
{{- range $shard := until (int $sink.shards) }}
{{- $args := list "sink" "prometheus" (print "--shard=" $shard) (print "--shards=" (int $sink.shards)) }}
{{- with $.Values.autoCapture }}
{{- if .enabled }}
{{- $args = append $args "--auto-capture" }}
{{- if hasKey . "perHour" }}
{{- $args = append $args (print "--captures-per-hour=" (int .perHour)) }}
{{- end }}
{{- end }}
{{- end }}
{{- include "ticktrace.worker" (dict "root" $ "component" (print "prometheus-sink-" $shard) "values" $sink "args" $args) }}
{{- end }}
