{{- with .Values.persistence }}
{{- if and .enabled (not .existingClaim) (not (include "reflexd.postgresql" $)) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "reflexd.name" $ }}
  labels: {{- include "reflexd.labels" (list $ "server") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .size }}}
{{- end }}
{{- end }}
