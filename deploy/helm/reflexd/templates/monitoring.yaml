{{- $name := include "reflexd.name" . }}
{{- $labels := merge (include "reflexd.labels" (list . "server") | fromYaml) .Values.monitoring.labels | toYaml }}

{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "reflexd.selector" (list . "server") | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.monitoring.interval }}
      # The alerts and the dashboard tell releases apart by their job. The
      # operator's own `service` label would displace that of reflexd's metrics.
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ .Release.Namespace }}/{{ $name }}}
        - {action: labeldrop, regex: service}
{{- end }}

{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
{{- $job := printf "job=\"%s/%s\"" .Release.Namespace $name }}
spec: {{- .Files.Get "files/alerts.yaml" | replace "job=\"reflexd\"" $job | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- merge (fromYaml $labels) (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  reflexd.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
