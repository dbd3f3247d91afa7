{{- if not .Values.kafka.brokers }}
{{- $who := list . "kafka" }}
{{- $name := printf "%s-kafka" (include "ticktrace.name" .) }}
{{- $values := .Values.trial.kafka }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "ticktrace.metadata" $who | nindent 2 }}
data:
  server.properties: |
    process.roles=broker,controller
    node.id=1
    listeners=PLAINTEXT://{{ include "ticktrace.listen" (list . 9092) }},CONTROLLER://127.0.0.1:9093
    advertised.listeners=PLAINTEXT://{{ include "ticktrace.brokers" . }}
    controller.listener.names=CONTROLLER
    controller.quorum.voters=1@127.0.0.1:9093
    log.dirs=/var/lib/kafka/data/log
    auto.create.topics.enable=false
    offsets.topic.replication.factor=1
    offsets.topic.num.partitions=3
    log.retention.hours=24
    log.retention.bytes=268435456
    log.segment.bytes=67108864
  # The image's own start-up script writes to its root file system.
  start.sh: |
    set -- java -XX:MaxRAMPercentage=50 -Dlog4j2.level=WARN -cp '/opt/kafka/libs/*'
    "$@" kafka.tools.StorageTool format --ignore-formatted -t dGlja3RyYWNlLXRyaWFsAA -c /etc/trial/server.properties
    exec "$@" kafka.Kafka /etc/trial/server.properties
---
apiVersion: v1
kind: Service
metadata:
  {{- include "ticktrace.metadata" $who | nindent 2 }}
spec:
  selector:
    {{- include "ticktrace.selector" $who | nindent 4 }}
  ports:
    - name: kafka
      port: 9092
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "ticktrace.metadata" $who | nindent 2 }}
spec:
  serviceName: {{ $name }}
  selector:
    matchLabels:
      {{- include "ticktrace.selector" $who | nindent 6 }}
  persistentVolumeClaimRetentionPolicy:
    whenDeleted: Delete
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote $values.size }}
  template:
    {{- $container := dict
      "image" $values.image
      "command" (list "/bin/sh" "-e" "/etc/trial/start.sh")
      "ports" (list (dict "name" "kafka" "containerPort" 9092))
      "readinessProbe" (dict "tcpSocket" (dict "port" "kafka") "periodSeconds" 5) }}
    {{- $volumes := dict
      "/etc/trial" (dict "name" "settings" "configMap" (dict "name" $name))
      "/tmp" (dict "name" "tmp" "emptyDir" dict)
      "/var/lib/kafka/data" (dict "name" "data" "fromTemplate" true) }}
    {{- include "ticktrace.pod" (dict "root" . "component" "kafka" "values" $values "container" $container "volumes" $volumes) | nindent 4 }}
{{- end }}
