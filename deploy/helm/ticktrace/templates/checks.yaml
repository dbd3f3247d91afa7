{{/* What a schema could refuse, but not explain. */}}
{{- with .Values.kafka }}
{{- $sasl := list }}
{{- range $name, $value := omit .sasl "passwordKey" }}
{{- if $value }}
{{- $sasl = append $sasl $name }}
{{- end }}
{{- end }}
{{- $needed := list "mechanism" "username" "secret" }}
{{- $optional := list }}
{{- if eq .sasl.mechanism "AWS_MSK_IAM" }}
{{- $needed = list "mechanism" }}
{{- $optional = list "secret" "serviceAccountAnnotations" }}
{{- else if ne .sasl.mechanism "OAUTHBEARER" }}
{{- else if .sasl.tokenUrl }}
{{- $optional = list "tokenUrl" "scope" "extensions" }}
{{- else if .sasl.audience }}
{{- $needed = list "mechanism" }}
{{- $optional = list "audience" "extensions" "serviceAccountAnnotations" }}
{{- else if and .sasl.secret (not .sasl.username) }}
{{- $needed = list "mechanism" }}
{{- $optional = list "secret" "extensions" }}
{{- else }}
{{- fail "OAUTHBEARER needs kafka.sasl.tokenUrl, kafka.sasl.audience, or a token in kafka.sasl.secret and no username" }}
{{- end }}
{{- if and .strimziUser (or $sasl .tls.clientSecret) }}
{{- fail "kafka.strimziUser has the credentials; leave kafka.sasl and kafka.tls.clientSecret empty" }}
{{- end }}
{{- if and .strimziUser (eq .strimziUser .tls.caSecret) }}
{{- fail "kafka.tls.caSecret has the clients' authority; the brokers' is in the Secret CLUSTER-cluster-ca-cert" }}
{{- end }}
{{- range $needed }}
{{- if and $sasl (not (has . $sasl)) }}
{{- fail (print "SASL needs all of kafka.sasl." (join ", kafka.sasl." $needed)) }}
{{- end }}
{{- end }}
{{- range $sasl }}
{{- if not (has . (concat $needed $optional)) }}
{{- fail (print "kafka.sasl." . " does not go with the other values of kafka.sasl") }}
{{- end }}
{{- end }}
{{- $s3 := $.Values.store.s3 }}
{{- if and (eq .sasl.mechanism "AWS_MSK_IAM") $s3.url $s3.secret (ne $s3.secret .sasl.secret) }}
{{- fail "a pod has one AWS identity; make kafka.sasl.secret and store.s3.secret the same, or use a role for both" }}
{{- end }}
{{- if and (not .brokers) (or $sasl .strimziUser .securityProtocol .tls.caSecret .tls.clientSecret) }}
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
