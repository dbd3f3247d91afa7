{{- if not (or .Values.store.s3.url .Values.store.claim.existing) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "ticktrace.metadata" (list . "store") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.store.claim.accessMode }}]
  {{- with .Values.store.claim.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .Values.store.claim.size }}
{{- end }}
