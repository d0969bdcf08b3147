{{- if include "reflexd.proxied" . }}
{{- $name := include "reflexd.name" . }}
{{- $self := list . "proxy" }}
{{- $files := (.Files.Glob "files/{haproxy.cfg,run-proxy}").AsConfig }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "reflexd.labels" $self | nindent 4 }}
data: {{- $files | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "reflexd.labels" $self | nindent 4 }}
spec:
  replicas: {{ .Values.proxy.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "reflexd.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "reflexd.labels" $self | nindent 8 }}
      annotations:
        checksum/files: {{ sha256sum $files | quote }}
    spec:
      {{- include "reflexd.pod" $self | nindent 6 }}
      # Streams never end by themselves, so waiting longer gains nothing.
      terminationGracePeriodSeconds: 10
      containers:
        - name: haproxy
          image: {{ quote .Values.proxy.image }}
          securityContext: {{- include "reflexd.containerSecurity" . | nindent 12 }}
          command: [sh, /etc/proxy/files/run-proxy, /etc/proxy/files/haproxy.cfg]
          {{- $most := ternary .Values.autoscaling.maxReplicas .Values.replicas .Values.autoscaling.enabled }}
          env:
            - {name: PROXY_LISTEN, value: "0.0.0.0:50051"}
            - {name: PROXY_STATUS_LISTEN, value: "0.0.0.0:8404"}
            - {name: PROXY_MAX_CONNECTIONS, value: "{{ int .Values.proxy.maxConnections }}"}
            # With room for pods that come and go, and in steps, so that scaling rarely restarts the proxy.
            - {name: PROXY_MAX_REPLICAS, value: "{{ div $most 16 | add1 | mul 32 }}"}
            - name: PROXY_REPLICAS_DNS
              value: {{ $name }}-replicas.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
            {{- if .Values.tls.enabled }}
            - {name: PROXY_TLS_CERT, value: /etc/proxy/tls/tls.crt}
            - {name: PROXY_REPLICAS_CA, value: /etc/proxy/tls/ca.crt}
            - name: PROXY_REPLICAS_TLS_NAME
              value: {{ .Values.tls.serverName | default (include "reflexd.host" .) | quote }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: status, containerPort: 8404}
          readinessProbe:
            httpGet: {port: status, path: /ready}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: status}
          # Connections still arrive until every node has dropped the endpoint.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          resources: {{- toYaml .Values.proxy.resources | nindent 12 }}
          volumeMounts:
            - {name: files, mountPath: /etc/proxy/files, readOnly: true}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /etc/proxy/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: files, configMap: {name: {{ $name }}-proxy}}
        {{- if .Values.tls.enabled }}
        {{- include "reflexd.tlsVolume" (list . true) | nindent 8 }}
        {{- end }}
{{- end }}
