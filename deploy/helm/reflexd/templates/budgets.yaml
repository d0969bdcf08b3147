{{- if and .Values.podDisruptionBudget.enabled (include "reflexd.several" .) }}
{{- range compact (list "server" (ternary "proxy" "" .Values.proxy.enabled)) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "reflexd.name" $ }}-{{ . }}
  labels: {{- include "reflexd.labels" (list $ .) | nindent 4 }}
spec:
  maxUnavailable: {{ $.Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "reflexd.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
