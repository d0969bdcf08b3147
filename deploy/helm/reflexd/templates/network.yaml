{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $name := include "reflexd.name" $ }}
{{- $proxied := include "reflexd.proxied" $ }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "reflexd.labels" (list $ "server") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "reflexd.selector" (list $ "server") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{- toYaml .clients | nindent 8 }}
      ports:
        - port: grpc
        {{- if $.Values.websocket.enabled }}
        - port: websocket
        {{- end }}
    - from: {{- toYaml .monitoring | nindent 8 }}
      ports: [{port: metrics}]
    {{- if $proxied }}
    - from:
        - podSelector:
            matchLabels: {{- include "reflexd.selector" (list $ "proxy") | nindent 14 }}
      ports: [{port: grpc}, {port: health}]
    {{- end }}
{{- if $proxied }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "reflexd.labels" (list $ "proxy") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "reflexd.selector" (list $ "proxy") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{- toYaml .clients | nindent 8 }}
      ports: [{port: grpc}]
    - from: {{- toYaml .monitoring | nindent 8 }}
      ports: [{port: status}]
{{- end }}
{{- end }}
{{- end }}
