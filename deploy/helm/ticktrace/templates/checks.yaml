{{/* What a schema could refuse, but not explain. */}}
{{- with .Values.kafka }}
{{- $sasl := list .sasl.mechanism .sasl.username .sasl.secret | compact | len }}
{{- if has $sasl (list 1 2) }}
{{- fail "SASL needs all of kafka.sasl.mechanism, kafka.sasl.username and kafka.sasl.secret" }}
{{- end }}
{{- if and (not .brokers) (or $sasl .securityProtocol .tls.caSecret .tls.clientSecret) }}
{{- fail "the trial's broker has no TLS or SASL; set kafka.brokers to your own" }}
{{- end }}
{{- if and (not .brokers) (gt (int $.Values.topics.replicationFactor) 1) }}
{{- fail "topics.replicationFactor is over 1, and the trial has one broker; set kafka.brokers" }}
{{- end }}
{{- end }}
{{- if gt (float64 .Values.pair.graceSeconds) (float64 .Values.pair.windowSeconds) }}
{{- fail "pair.windowSeconds has to be at least pair.graceSeconds" }}
{{- end }}
{{- if and .Values.autoscaling.enabled (not (or .Values.autoscaling.prometheusUrl .Values.trial.monitoring)) }}
{{- fail "autoscaling needs autoscaling.prometheusUrl, or trial.monitoring" }}
{{- end }}
