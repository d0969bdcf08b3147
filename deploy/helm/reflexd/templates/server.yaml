{{- $name := include "reflexd.name" . }}
{{- $self := list . "server" }}
{{- $several := include "reflexd.several" . }}
{{- $postgresql := include "reflexd.postgresql" . }}
{{- $gpu := .Values.gpu.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "reflexd.labels" $self | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- if $several }}
  # The proxy learns of a new pod from DNS, whose answers are cached for up to 30 s.
  minReadySeconds: 35
  strategy:
    type: RollingUpdate
    {{- if $gpu }}
    # There may be no spare GPU for a further pod.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  {{- else }}
  # The new pod resumes the sessions that the old one saved.
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels: {{- include "reflexd.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "reflexd.labels" $self | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- $annotations := deepCopy .Values.podAnnotations }}
      {{- with .Values.postgresql.uri }}
      {{- $_ := set $annotations "checksum/postgresql" (sha256sum .) }}
      {{- end }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "reflexd.pod" $self | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.shutdown.drainSeconds .Values.shutdown.saveSeconds }}
      {{- if and $gpu .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ quote .Values.gpu.runtimeClassName }}
      {{- end }}
      {{- range $key, $value := pick .Values "nodeSelector" "tolerations" "affinity" }}
      {{- with $value }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: reflexd
          {{- $tag := .Values.image.tag | default (print .Chart.AppVersion (ternary "-cuda" "" $gpu)) }}
          image: {{ printf "%s:%v" .Values.image.repository $tag | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          securityContext: {{- include "reflexd.containerSecurity" . | nindent 12 }}
          args:
            - --listen=0.0.0.0:50051
            {{- if .Values.websocket.enabled }}
            - --websocket-listen=0.0.0.0:8000
            {{- end }}
            - --health-listen=0.0.0.0:50052
            - --metrics-listen=0.0.0.0:9464
            - --drain={{ .Values.shutdown.drainSeconds }}s
            - --device={{ ternary "auto" "cpu" $gpu }}
            {{- if not $postgresql }}
            - --data-dir=/var/lib/reflexd
            {{- end }}
            {{- if not .Values.auth.anonymous }}
            - --tokens=/etc/reflexd/tokens/tokens
            {{- else if not .Values.tls.requireClientCertificate }}
            - --allow-anonymous
            {{- end }}
            {{- if .Values.tls.enabled }}
            - --tls-cert=/etc/reflexd/tls/tls.crt
            - --tls-key=/etc/reflexd/tls/tls.key
            {{- end }}
            {{- if .Values.tls.requireClientCertificate }}
            - --tls-client-ca=/etc/reflexd/tls/ca.crt
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- if or $postgresql .Values.extraEnv }}
          env:
            {{- if $postgresql }}
            - name: REFLEXD_STORE
              valueFrom:
                secretKeyRef:
                  name: {{ .Values.postgresql.existingSecret | default (print $name "-postgresql") | quote }}
                  key: {{ quote .Values.postgresql.secretKey }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            {{- if .Values.websocket.enabled }}
            - {name: websocket, containerPort: 8000}
            {{- end }}
            - {name: health, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          # Ten minutes to load the models.
          startupProbe:
            grpc: {port: 50052}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            grpc: {port: 50052, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
          {{- $resources := deepCopy (.Values.resources | default dict) }}
          {{- if $gpu }}
          {{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resourceName 1)) }}
          {{- end }}
          resources: {{- toYaml $resources | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if not $postgresql }}
            - {name: data, mountPath: /var/lib/reflexd}
            {{- end }}
            {{- if not .Values.auth.anonymous }}
            - {name: tokens, mountPath: /etc/reflexd/tokens, readOnly: true}
            {{- end }}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /etc/reflexd/tls, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $postgresql }}
        {{- else if .Values.persistence.enabled }}
        - name: data
          persistentVolumeClaim:
            claimName: {{ .Values.persistence.existingClaim | default $name | quote }}
        {{- else }}
        - {name: data, emptyDir: {}}
        {{- end }}
        {{- if not .Values.auth.anonymous }}
        - name: tokens
          secret:
            secretName: {{ include "reflexd.tokensSecret" . | quote }}
            defaultMode: 288 # 0440
            items: [{key: tokens, path: tokens}]
        {{- end }}
        {{- if .Values.tls.enabled }}
        {{- include "reflexd.tlsVolume" (list . .Values.tls.requireClientCertificate) | nindent 8 }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
