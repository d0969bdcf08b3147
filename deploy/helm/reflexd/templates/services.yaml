{{- $name := include "reflexd.name" . }}
{{- $front := list . (ternary "server" "proxy" (empty (include "reflexd.proxied" .))) }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "reflexd.labels" (list . "service") | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "reflexd.selector" $front | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.service.port }}
      targetPort: grpc
      appProtocol: {{ ternary "tls" "grpc" .Values.tls.enabled }}
---
# An address for each replica, for the proxy and for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-replicas
  labels: {{- include "reflexd.labels" (list . "server") | nindent 4 }}
spec:
  clusterIP: None
  # The proxy checks readiness itself, sooner than DNS could tell it.
  publishNotReadyAddresses: true
  selector: {{- include "reflexd.selector" (list . "server") | nindent 4 }}
  ports:
    - {name: grpc, port: 50051}
    - {name: health, port: 50052}
    - {name: metrics, port: 9464}
{{- if .Values.websocket.enabled }}
---
# A connection is a session and stays on its pod, so it needs no proxy.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-websocket
  labels: {{- include "reflexd.labels" (list . "service") | nindent 4 }}
  {{- with .Values.websocket.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.websocket.service.type }}
  selector: {{- include "reflexd.selector" (list . "server") | nindent 4 }}
  ports:
    - name: websocket
      port: {{ .Values.websocket.service.port }}
      targetPort: websocket
      appProtocol: kubernetes.io/{{ ternary "wss" "ws" .Values.tls.enabled }}
{{- end }}
